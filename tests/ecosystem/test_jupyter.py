"""Run the example notebook in a real kernel, against the mock Hub server."""

import os
import re
import shutil

import pytest
from support import ROOT
lazy import nbformat
lazy from nbclient import NotebookClient

pytestmark = pytest.mark.ecosystem


def test_notebook_trains_and_publishes_a_model(text_file, hub):
    shutil.copy(text_file, "book.txt")
    notebook = nbformat.read(ROOT / "examples" / "text_to_hub.ipynb", as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    cells[0].source += "\nMINUTES = 0.1\nimport tinygpt.console\ntinygpt.console.SECONDS_BETWEEN_REDRAWS = 0"
    redraws = []

    class RecordingClient(NotebookClient):
        def process_message(self, message, *arguments):
            if message["msg_type"] == "update_display_data":
                redraws.append(message["content"]["data"]["text/html"])
            return super().process_message(message, *arguments)

    RecordingClient(notebook, timeout=600).execute(env=os.environ | hub.get_environment() | {"IPYTHONDIR": "ipython"})

    assert hub.private["me/my-first-gpt"] and {"model.safetensors", "README.md"} < hub.repos["me/my-first-gpt"].keys()
    assert cells[-1].outputs[-1].text.startswith("Once upon a time") and "image/png" in cells[2].outputs[0].data

    # One progress bar reaches 100% and is cleared. All other output is plain text on stdout.
    training_outputs = cells[1].outputs
    fractions = [float(value) for value in re.findall(r'<progress value="(.*?)"', "".join(redraws))]
    assert fractions[-1] == 1 and redraws[-1] == ""
    assert {output.data["text/html"] for output in training_outputs if output.output_type == "display_data"} == {""}
    streams = [output for output in training_outputs if output.output_type == "stream"]
    assert [output.text for output in streams if output.name == "stderr" or re.search("[\r\x1b]", output.text)] == []
    assert "bits per byte on validation" in "".join(output.text for output in streams).splitlines()[-1]
