import pytest

from support.lsp import Editor


@pytest.fixture
def editor(tmp_path):
    with Editor(tmp_path, {"clientCommands": True}) as editor:
        yield editor
