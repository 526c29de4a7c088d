"""Execute a notebook in a real kernel, print each check's verdict, and write the result as an HTML page."""

import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def execute(path):
    """Cells that are meant to fail carry the tag `raises-exception`."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        NotebookClient(notebook, timeout=600, resources={"metadata": {"path": folder}}).execute()
    return notebook


def reports(notebook):
    """The plain text of each report, in order."""
    bundles = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    return [bundle["text/plain"] for bundle in bundles if 'class="nbg ' in bundle.get("text/html", "")]


def main(source, target):
    from nbconvert import HTMLExporter

    notebook = execute(source)
    for report in reports(notebook):
        print(report.splitlines()[0])
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    Path(target).write_text(HTMLExporter().from_notebook_node(notebook)[0], encoding="utf-8")
    print(f"Wrote {target}")


if __name__ == "__main__":
    main(*sys.argv[1:])
