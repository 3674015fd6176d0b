/** The log, and how errors reach the user. */

import * as vscode from "vscode";
import { withoutLinks } from "./text";

export const log = vscode.window.createOutputChannel("DeepSpeed Debugger", { log: true });

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

export function showError(error: unknown): void {
  log.error(messageOf(error));
  void vscode.window.showErrorMessage(withoutLinks(messageOf(error)), "Show logs").then((choice) => {
    if (choice) log.show();
  });
}

/** Runs `action`. If it fails, the user is told once and the result is undefined. */
export async function reportingErrors<T>(action: () => T | PromiseLike<T>): Promise<T | undefined> {
  try {
    return await action();
  } catch (error) {
    showError(error);
    return undefined;
  }
}

export function command(name: string, action: (...args: never[]) => unknown): vscode.Disposable {
  return vscode.commands.registerCommand(name, (...args: never[]) => reportingErrors(() => action(...args)));
}

export function withProgress<T>(
  title: string,
  task: (signal: AbortSignal) => Promise<T>,
): Thenable<T | undefined> {
  const options = { title, location: vscode.ProgressLocation.Notification, cancellable: true };
  return vscode.window.withProgress(options, async (_progress, token) => {
    const cancellation = new AbortController();
    token.onCancellationRequested(() => {
      cancellation.abort();
    });
    try {
      return await task(cancellation.signal);
    } catch (error) {
      if (token.isCancellationRequested) return undefined;
      throw error;
    }
  });
}
