/** Findings in the editor: those of a session's job, and those of explain, doctor and stacks. */

import * as vscode from "vscode";
import type { Cli } from "./cli";
import { command, withProgress } from "./messages";
import { pickJob } from "./picker";
import type { Finding, Reports } from "./reports";
import { onAdapterEvent } from "./session";
import { folderOf } from "./workspace";

interface Answer {
  findings: Finding[];
  text?: string;
}

export function registerDiagnosis(cli: Cli, reports: Reports): vscode.Disposable[] {
  async function diagnose(title: string, words: string[], allClear: string, input?: string): Promise<void> {
    const folder = folderOf();
    const answer = await withProgress(title, (signal) => cli.json<Answer>(words, { folder, input, signal }));
    if (!answer) return;
    const report = {
      title,
      text: answer.text ?? answer.findings.map(paragraph).join("\n"),
      folder: folder?.uri.fsPath,
    };
    const [first] = answer.findings;
    if (first) reports.announce(first, report);
    else if (answer.text) await reports.show(report);
    else void vscode.window.showInformationMessage(allClear);
  }

  return [
    onAdapterEvent("dsdebug/findings", ({ session, body }) => {
      const { findings, text } = body as Required<Answer>;
      const folder = (session.configuration.cwd as string | undefined) ?? session.workspaceFolder?.uri.fsPath;
      if (findings[0]) reports.announce(findings[0], { title: "DeepSpeed job report", text, folder });
    }),
    command("dsdebug.explain", () => {
      const editor = vscode.window.activeTextEditor;
      if (!editor)
        throw new Error(
          "Open the job's log first. For a very large one, run `dsdebug explain LOG` in a terminal.",
        );
      const log = editor.document.getText(editor.selection.isEmpty ? undefined : editor.selection);
      return diagnose(
        "DeepSpeed log report",
        ["explain", "--json", "-"],
        "This text shows no known failure.",
        log,
      );
    }),
    command("dsdebug.doctor", () =>
      diagnose("DeepSpeed environment check", ["doctor", "--json"], "Nothing is amiss."),
    ),
    command("dsdebug.stacks", async () => {
      const job = await pickJob(cli, { folder: folderOf() });
      if (job) await diagnose("DeepSpeed job stacks", ["stacks", "--json", job.id], "The job is not stuck.");
    }),
  ];
}

function paragraph({ id, summary, evidence, advice }: Finding): string {
  const body = [...evidence, ...advice.map((line) => `Try: ${line}`)];
  return `dsdebug: ${summary} [${id}]\n${body.map((line) => `  ${line}\n`).join("")}`;
}
