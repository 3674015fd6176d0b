import * as vscode from "vscode";

/** The folder of `uri`, or of the file being edited, or else the workspace's first. */
export function folderOf(
  uri = vscode.window.activeTextEditor?.document.uri,
): vscode.WorkspaceFolder | undefined {
  return (uri && vscode.workspace.getWorkspaceFolder(uri)) ?? vscode.workspace.workspaceFolders?.[0];
}
