from dsdebug.configs import jsonc

LAUNCH_JSON = """{
  "configurations": [
    {"name": "plain 🚀", "type": "debugpy", "request": "launch", "program": "tool.py"},
    {
      "name": "train", // two cards
      "type": "debugpy",
      "request": "launch",
      "program": "/opt/env/bin/deep‸speed",
      "args": ["--num_gpus", "2", "train.py", "--epochs", "1"],
    },
  ],
}
"""


def test_a_stock_entry_is_marked_and_converted(editor):
    file = editor.open(LAUNCH_JSON, ".vscode/launch.json", "jsonc")
    [found] = file.diagnostics()
    assert (found.code, file.text_in(found.range)) == ("stock-launch", '"/opt/env/bin/deepspeed"')

    [edits] = file.quick_fixes().values()
    file.apply(edits)
    plain, converted = jsonc.parse(file.text).plain()["configurations"]
    assert (plain["type"], converted["type"], converted["program"]) == ("debugpy", "deepspeed", "train.py")
    assert (converted["launcherArgs"], converted["args"]) == (["--num_gpus", "2"], ["--epochs", "1"])
    assert "// two cards" in file.text
    assert file.diagnostics() == []
