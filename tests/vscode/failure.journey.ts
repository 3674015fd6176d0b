import { expect } from "@playwright/test";
import { test } from "./editor";

const TRAIN = `import os


def load():
    raise type("[the manual](command:dsdebug.showLogs)", (Exception,), {})("bad batch")  # @raise


print(f"rank {os.environ['RANK']} starts")  # @start
load()
`;
const LOG = `Traceback (most recent call last):
  File "train.py", line 5, in load
torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.
`;

test("F5 runs the open file with no launch.json, and its failure is reported as text", async ({
  editor,
  page,
}) => {
  await editor.open(editor.project({ "train.py": TRAIN }));
  await editor.setBreakpoint("train.py", "@start");
  await page.keyboard.press("F5");
  await expect(editor.ranksView).toContainText(`stopped at train.py:${editor.lineOf("train.py", "@start")}`);
  await page.keyboard.press("F5");
  await expect(page.locator(".exception-widget")).toContainText("bad batch");
  await editor.finish();

  const message = editor.notification("the manual");
  await expect(message).toContainText("(command:dsdebug.showLogs)");
  await expect(message.locator(".notification-list-item-message a")).toHaveCount(0);
  await message.getByRole("button", { name: "Show report" }).click();
  const link = page.locator(".part.editor .detected-link", { hasText: /train\.py/ }).first();
  await expect(link).toBeVisible();
  await editor.screenshot("report");
  // Under Ctrl the editor draws the link anew, and Playwright would hold back a click on the new element.
  await link.click({ modifiers: ["Control"], force: true });
  await expect(page.locator(".tab.active")).toContainText("train.py");
  await expect(editor.statusBar).toContainText(`Ln ${editor.lineOf("train.py", "@raise")},`);
});

test("a saved log is explained, and the doctor checks the interpreter", async ({ editor, page }) => {
  await editor.open(editor.project({ "train.py": TRAIN, "job.log": LOG }));
  await editor.openFile("job.log");
  await editor.command("Explain this log");
  await editor
    .notification(/GPU memory/)
    .getByRole("button", { name: "Show report" })
    .click();
  await expect(editor.text).toContainText("gpu-oom");
  await editor.screenshot("explain");

  await editor.command("Check the environment");
  await editor.notification(/torch/).getByRole("button", { name: "Show report" }).click();
  await expect(page.locator(".tab.active")).toContainText("environment check");
  await expect(editor.text).toContainText(`${editor.server.home}/bare/bin/python3`);
  await editor.screenshot("doctor");
});
