import json

from lsprotocol import types

from support.dsconfigs import CLEAN


def test_a_typo_is_marked_until_it_is_put_right(editor):
    file = editor.open(CLEAN.replace("zero_optimization", "zero_optimisation"), "settings.conf", "properties")
    [found] = file.diagnostics()
    assert (found.code, found.severity) == ("config-unknown-key", types.DiagnosticSeverity.Warning)
    assert file.text_in(found.range) == '"zero_optimisation"'
    file.change(CLEAN)
    assert file.diagnostics() == []

    file.change(CLEAN.replace('"stage": 3', '"stage": 5'))
    assert [found.code for found in file.diagnostics()] == ["config-invalid"]
    file.close()
    assert file.diagnostics() == []


def test_ranges_count_utf_16_units_and_the_protocols_line_ends(editor):
    text = CLEAN.replace('"bf16"', '"_note": "🚀\u2028ü\x85", "dump_state": "no", "bf16"').replace(
        "\n", "\r\n"
    )
    file = editor.open(text)
    [found] = file.diagnostics()
    assert found.range == types.Range(types.Position(3, 34), types.Position(3, 38))
    assert file.text_in(found.range) == '"no"'


def test_other_json_gets_no_word(editor):
    others = [
        {"name": "app", "scripts": {"test": "zero_optimization"}},
        {"train_batch_size": 8, "gradient_accumulation_steps": 2, "fp16": True, "learning_rate": 1e-4},
        {"global_step": 10, "log_history": [], "train_batch_size": 8},
        {"model": "small", "deepspeed": json.loads(CLEAN)},
        [json.loads(CLEAN)],
    ]
    for text in [*map(json.dumps, others), '{"fp16": ', "", CLEAN + " " * 300_000]:
        file = editor.open(text)
        assert (file.diagnostics(), file.hover(), file.completions()) == (None, None, {})


def test_a_config_can_be_typed_from_nothing(editor):
    file = editor.open("")
    for length in range(0, len(CLEAN) - 2, 3):
        file.change(CLEAN[:length] + "‸")
        file.completions()
        if length > CLEAN.index("gradient"):
            assert file.diagnostics()[0].code == "config-syntax"
    file.change(CLEAN)
    assert file.diagnostics() == []
    assert [line for line in editor.log if line.type == types.MessageType.Error] == []
