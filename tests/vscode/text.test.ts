import { expect, test } from "@playwright/test";
import { locationsIn } from "../../extension/text";

const REPORTS: [report: string, path: string, linked: string][] = [
  ["It was at train.py:12 in main.", "train.py", "train.py:12"],
  ["in load (pkg/données.py:12)", "pkg/données.py", "pkg/données.py:12"],
  ["at /my project/train.py:12.", "/my project/train.py", "/my project/train.py:12"],
  ["/dev/shm filled at /work/train.py:12", "/work/train.py", "/work/train.py:12"],
  ['  File "my dir/train.py", line 12, in main', "my dir/train.py", 'File "my dir/train.py", line 12'],
];

for (const [report, path, linked] of REPORTS) {
  test(`finds the location in: ${report}`, () => {
    const start = report.indexOf(linked);
    expect(locationsIn(report)).toContainEqual({ path, line: 12, start, end: start + linked.length });
  });
}

test("finds no location in a time or a rank", () => {
  expect(locationsIn("12:30:05 rank 3: 17")).toEqual([]);
});
