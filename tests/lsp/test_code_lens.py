from support.lsp import Editor

SCRIPT = """# deepspeed old.py
deepspeed --num_gpus 2 \\
    pretrain.py
echo deepspeed is done
torchrun --nproc_per_node 4 tune.py
"""


def test_each_launch_has_a_lens_that_names_its_line(editor):
    file = editor.open(SCRIPT, "my run.sh", "shellscript")
    assert [
        (lens.range.start.line, lens.command.command, list(lens.command.arguments)) for lens in file.lenses()
    ] == [(line, "dsdebug.debugLaunch", [{"path": str(file.path), "line": line}]) for line in (1, 4)]
    [entry] = editor.command("generate", path=str(file.path), line=4)["configurations"]
    assert entry["command"][-1] == "tune.py"

    file.change('if [ "')
    assert file.lenses() == []


def test_a_client_without_the_command_gets_no_lens(tmp_path):
    with Editor(tmp_path) as editor:
        assert editor.open(SCRIPT, "run.sh", "shellscript").lenses() == []
