import { expect } from "@playwright/test";
import { test } from "./editor";
import { FULL_PYTHON } from "./server";

const TRAIN = `import torch
import torch.distributed as dist


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    shard = 10 * rank + 7
    total = torch.tensor([shard])  # @first
    total += 1  # @second
    dist.all_reduce(total)  # @third
    print(f"rank {rank} total {total.item()}")
    dist.destroy_process_group()


main()
`;

test("ranks step as a group or alone, wait in a collective, and compare values", async ({ editor, page }) => {
  const launch = {
    type: "deepspeed",
    request: "launch",
    name: "train",
    program: "train.py",
    python: FULL_PYTHON,
  };
  const configurations = [{ ...launch, launcherArgs: ["--num_gpus", "2"] }];
  await editor.open(editor.project({ "train.py": TRAIN, ".vscode/launch.json": { configurations } }));
  const groupAt = (marker: string) =>
    editor.ranksView.getByRole("treeitem", {
      name: `train.py:${editor.lineOf("train.py", marker)}`,
      expanded: true,
    });
  await editor.setBreakpoint("train.py", "@first");
  await page.keyboard.press("F5");
  await editor.expectStopped(0, 1);
  await editor.focus(0);

  await editor.variable("shard").click({ button: "right" });
  await editor.menu("Compare Across Ranks");
  await expect(editor.debugConsole).toContainText(/rank 0\W+7.*rank 1\W+17/s);
  await editor.screenshot("compare");

  await page.keyboard.press("F10");
  await expect(groupAt("@second")).toBeVisible();
  await expect(editor.ranksView.getByRole("treeitem", { level: 1 })).toHaveCount(1);

  await editor.thread(1).hover();
  await editor.thread(1).getByRole("button", { name: "Step Over on This Rank Only" }).click();
  await expect(groupAt("@third")).toBeVisible();
  await expect(groupAt("@second")).toBeVisible();

  await editor.thread(1).hover();
  await editor.screenshot("row-buttons");

  await editor.rankRow(1).hover();
  await editor.rankRow(1).getByRole("button", { name: "Continue This Rank Only" }).click();
  await expect(editor.thread(1)).toContainText(/waiting in all_reduce/i);
  await expect(editor.ranksView).toContainText("waiting in all_reduce");
  await editor.focus(0);
  await expect(editor.variable("shard")).toHaveText(/= ?7$/);
  await editor.screenshot("waiting");

  await editor.finish();
  await editor.command("Terminal: Focus on Terminal View");
  for (const rank of [0, 1]) await expect(editor.terminal).toContainText(`rank ${rank} total 26`);
});
