from support.dsconfigs import CLEAN


def test_a_key_is_explained_with_its_choices_and_default(editor):
    file = editor.open(CLEAN.replace("stage", "sta‸ge"))
    hover = file.hover()
    assert file.text_in(hover.range) == '"stage"'
    assert "3: parameters too" in hover.contents.value
    assert "One of `0`, `1`, `2`, `3`." in hover.contents.value
    assert hover.contents.value.endswith(": `0`.")


def test_the_files_own_text_never_reaches_a_hover(editor):
    link = "[click](command:quit)"
    assert editor.open(CLEAN.replace("stage", f"‸{link}")).hover() is None
    assert "click" not in editor.open(CLEAN.replace("cpu", f"‸{link}")).hover().contents.value
