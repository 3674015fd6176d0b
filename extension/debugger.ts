/** The `deepspeed` debug type: completes a configuration and starts the adapter. */

import * as path from "node:path";
import * as vscode from "vscode";
import type { Cli } from "./cli";
import { findInterpreter } from "./interpreter";
import { command, reportingErrors, showError } from "./messages";
import { type Attachment, pickAttachment } from "./picker";
import { DEBUG_TYPE } from "./session";
import { folderOf } from "./workspace";

type Folder = vscode.WorkspaceFolder | undefined;

interface Configuration extends vscode.DebugConfiguration, Attachment {
  python?: unknown;
  program?: string;
}

export function registerDebugger(cli: Cli): vscode.Disposable[] {
  return [
    vscode.debug.registerDebugConfigurationProvider(DEBUG_TYPE, {
      resolveDebugConfiguration: (_folder, configuration) =>
        reportingErrors(() =>
          configuration.request ? configuration : { ...currentFile(), ...configuration },
        ),
      resolveDebugConfigurationWithSubstitutedVariables: (folder, configuration) =>
        reportingErrors(() => complete(cli, folder, configuration)),
    }),
    vscode.debug.registerDebugAdapterDescriptorFactory(DEBUG_TYPE, {
      createDebugAdapterDescriptor(session) {
        const python = session.configuration.python as string;
        const { command, args, options } = cli.invocationWith(python, ["dap"], session.workspaceFolder);
        return new vscode.DebugAdapterExecutable(command, args, options);
      },
    }),
    // VS Code itself says nothing of an adapter that dies before its first answer.
    vscode.debug.registerDebugAdapterTrackerFactory(DEBUG_TYPE, {
      createDebugAdapterTracker: () => ({
        onExit(status) {
          if (status)
            showError(
              `The debug adapter ended with status ${status}. Run \`dsdebug dap\` in a terminal to see why.`,
            );
        },
      }),
    }),
    command("dsdebug.attach", () =>
      vscode.debug.startDebugging(folderOf(), {
        type: DEBUG_TYPE,
        request: "attach",
        name: "DeepSpeed: attach",
      }),
    ),
  ];
}

/** What F5 does with no launch.json. */
function currentFile(): Configuration {
  const document = vscode.window.activeTextEditor?.document;
  if (document?.languageId !== "python") {
    throw new Error('Open the training script and press F5, or run "Generate DeepSpeed debug config".');
  }
  return { type: DEBUG_TYPE, request: "launch", name: path.basename(document.fileName), program: "${file}" };
}

async function complete(cli: Cli, folder: Folder, given: Configuration): Promise<Configuration | undefined> {
  const configured = given.python ?? "";
  if (typeof configured !== "string")
    throw new Error('"python" must be one string: the interpreter\'s path.');
  const python = await findInterpreter(folder, configured);
  const workspaceFolder = folder?.uri.fsPath;
  const configuration: Configuration = {
    internalConsoleOptions: given.console === "internalConsole" ? "openOnSessionStart" : "neverOpen",
    ...given,
    python,
    workspaceFolder,
  };
  if (given.request === "launch") {
    const cwd = workspaceFolder ?? (given.program && path.dirname(given.program));
    return { console: "integratedTerminal", cwd, ...configuration };
  }
  if (given.job) return configuration;
  const attachment = await pickAttachment(cli, { folder, python }, given);
  return attachment && { ...configuration, ...attachment };
}
