from support.dsconfigs import CLEAN


def test_a_misspelt_key_is_renamed(editor):
    file = editor.open(CLEAN.replace("reduce_bucket", "reduce_‸buket"))
    fixes = file.quick_fixes()
    assert list(fixes) == ["Rename it to reduce_bucket_size", "Remove zero_optimization.reduce_buket_size"]
    file.apply(fixes["Rename it to reduce_bucket_size"])
    assert file.text == CLEAN


def test_a_misplaced_key_is_moved_and_the_rest_stays(editor):
    clean = CLEAN.replace("{\n", '{\n  "_note": "🚀",\n', 1).replace("\n", "\r\n")
    misplaced = clean.replace('    "stage": 3,\r\n', "").replace('"bf16"', '"sta‸ge": 3,\r\n  "bf16"')
    file = editor.open(misplaced)
    file.apply(file.quick_fixes()["Move it to zero_optimization.stage"])
    assert file.text == clean


def test_only_the_fault_at_the_cursor_is_offered(editor):
    assert editor.open("‸" + CLEAN.replace("reduce_bucket", "reduce_buket")).quick_fixes() == {}
