"""An editor: pygls's own client, driving a real `dsdebug lsp`."""

import asyncio
import contextlib
import itertools
import os
import re

from lsprotocol import types
from pygls.lsp.client import LanguageClient

from dsdebug.install import own_command

DEADLINE = 60


def position_of(text, offset):
    lines = re.split(r"\r\n?|\n", text[:offset])
    return types.Position(len(lines) - 1, len(lines[-1].encode("utf-16-le")) // 2)


def offset_of(text, position):
    return max(at for at in range(len(text) + 1) if position_of(text, at) == position)


class Editor:
    """Each call runs the client's event loop until the answer is there, so tests need not be async."""

    def __init__(self, workspace, options=None, environment=None):
        self.workspace = workspace
        self.published = []
        self.log = []
        self._loop = asyncio.new_event_loop()
        self._names = itertools.count()
        self.client = LanguageClient("tests", "1")
        self._news = asyncio.Event()
        self._collect(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS, self.published)
        self._collect(types.WINDOW_LOG_MESSAGE, self.log)
        self._collect(types.WINDOW_SHOW_MESSAGE, self.log)
        environment = os.environ | {"XDG_CACHE_HOME": str(workspace / ".cache")} | (environment or {})
        self._run(self.client.start_io(*own_command(), "lsp", cwd=workspace, env=environment))
        params = types.InitializeParams(
            types.ClientCapabilities(), root_uri=workspace.as_uri(), initialization_options=options
        )
        self.request(types.INITIALIZE, params)
        self.client.initialized(types.InitializedParams())

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with contextlib.closing(self._loop):
            self.request(types.SHUTDOWN, None)
            self.client.exit(None)
            self._run(self.client.stop())

    def _collect(self, method, into):
        @self.client.feature(method)
        def collect(params):
            into.append(params)
            self._news.set()

    def _run(self, work):
        return self._loop.run_until_complete(asyncio.wait_for(work, DEADLINE))

    def wait_for(self, condition):
        while not (result := condition()):
            self._news.clear()
            self._run(self._news.wait())
        return result

    def request(self, method, params):
        async def ask():
            return await self.client.protocol.send_request_async(method, params)

        return self._run(ask())

    def command(self, name, **argument):
        arguments = [{"workspace": str(self.workspace), **argument}]
        params = types.ExecuteCommandParams(f"dsdebug.server.{name}", arguments)
        return self.request(types.WORKSPACE_EXECUTE_COMMAND, params)

    def open(self, text, name=None, language="json"):
        return File(self, self.workspace / (name or f"file {next(self._names)}.json"), text, language)


class File:
    """An open document. A `‸` in its text is the cursor."""

    def __init__(self, editor, path, text, language):
        self.editor, self.path, self.version = editor, path, 1
        self.id = types.TextDocumentIdentifier(path.as_uri())
        self._take(text)
        item = types.TextDocumentItem(self.id.uri, language, self.version, self.text)
        editor.client.text_document_did_open(types.DidOpenTextDocumentParams(item))

    def _take(self, text):
        self.text = text.replace("‸", "")
        self.cursor = position_of(text, max(text.find("‸"), 0))

    def change(self, text):
        self._take(text)
        self.version += 1
        document = types.VersionedTextDocumentIdentifier(self.version, self.id.uri)
        change = types.TextDocumentContentChangeWholeDocument(self.text)
        self.editor.client.text_document_did_change(types.DidChangeTextDocumentParams(document, [change]))

    def close(self):
        self.editor.client.text_document_did_close(types.DidCloseTextDocumentParams(self.id))

    def diagnostics(self):
        """The latest, or None if the server has never spoken of this file."""
        self.hover()  # The server answers in order, so what it had to say has come by now.
        ours = [list(news.diagnostics) for news in self.editor.published if news.uri == self.id.uri]
        return ours[-1] if ours else None

    def text_in(self, span):
        return self.text[offset_of(self.text, span.start) : offset_of(self.text, span.end)]

    def apply(self, edits):
        text = self.text
        for edit in sorted(edits, key=lambda edit: edit.range.start, reverse=True):
            start, end = offset_of(self.text, edit.range.start), offset_of(self.text, edit.range.end)
            text = text[:start] + edit.new_text + text[end:]
        self.change(text)

    def hover(self):
        return self.editor.request(types.TEXT_DOCUMENT_HOVER, types.HoverParams(self.id, self.cursor))

    def completions(self):
        items = self.editor.request(
            types.TEXT_DOCUMENT_COMPLETION, types.CompletionParams(self.id, self.cursor)
        )
        return {item.label: item for item in items}

    def quick_fixes(self):
        params = types.CodeActionParams(
            self.id, types.Range(self.cursor, self.cursor), types.CodeActionContext([])
        )
        actions = self.editor.request(types.TEXT_DOCUMENT_CODE_ACTION, params)
        return {action.title: action.edit.changes[self.id.uri] for action in actions}

    def lenses(self):
        return list(self.editor.request(types.TEXT_DOCUMENT_CODE_LENS, types.CodeLensParams(self.id)))
