"""Each notebook shows its outputs, and still runs once its parameters are made small."""

import nbclient
import nbformat
import pytest

from tests import tiny

SMALL = {
    "sabi_on_your_own_module": "EPOCHS = 6",
    "wsfsa_attention_maps": "DATA, BACKBONE, SIZE, BATCHES = {{'path': 'a.npz'}}, 'small', 16, 2",
    "ddsud": "DATA, ENCODER = {{'path': 'a.conll'}}, {encoder!r}",
}


@pytest.mark.parametrize("path", sorted(tiny.ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path, encoder, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    assert notebook.cells[-1].outputs
    tiny.write_npz("a.npz")
    tiny.write_conll("a.conll", tiny.sentences())
    [parameters] = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    parameters.source = SMALL[path.stem].format(encoder=encoder)
    nbclient.NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    assert notebook.cells[-1].outputs
