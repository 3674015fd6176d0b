import * as vscode from "vscode";

/** The folder of `uri`, or of the file being edited, or else the workspace's first. */
export function folderOf(uri = vscode.window.activeTextEditor?.document.uri): vscode.WorkspaceFolder | undefined {
  return (uri && vscode.workspace.getWorkspaceFolder(uri)) ?? vscode.workspace.workspaceFolders?.[0];
}

/** Calls `listener` whenever a process that could not start, or started with another interpreter, should start anew. */
export function onEnvironmentChange(listener: () => void): vscode.Disposable {
  return vscode.Disposable.from(
    vscode.workspace.onDidGrantWorkspaceTrust(listener),
    vscode.workspace.onDidChangeConfiguration((change) => {
      if (change.affectsConfiguration("dsdebug.python")) listener();
    }),
  );
}
