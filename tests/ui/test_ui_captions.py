"""What the dataset's page shows and writes, for untidy datasets, beside what training reads."""

import html
import io
import json
import re
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
from PIL import Image
from support.captioners import Describer
from support.datasets import encode, error, make_image, read, write_files
from support.messy import CASES
from support.runs import contents
from support.ui import Interface

import latentsmith
from latentsmith.data.settings import Preprocessing
from latentsmith.errors import StoppedError
from latentsmith.events import jobs
from latentsmith.ui.dataset_view import DatasetView
from latentsmith.ui.edits import EditHistory
from latentsmith.ui.listing import Listing
from latentsmith.ui.tasks import TASKS
from latentsmith.ui.workspace import Workspace

PNG = encode(make_image(0))
CARD = r'(?s)data-name="([^"]*)"((?:(?!</article>).)*?)<textarea([^>]*)>(.*?)</textarea>'


@pytest.fixture(scope="module")
def ui(tmp_path_factory):
    with Interface(tmp_path_factory.mktemp("captions") / "work").running() as running:
        yield running


class Page:
    """One visit to a dataset, without a browser."""

    def __init__(self, ui, path):
        self.ui, self.path, self.query = ui, path, urlencode({"path": path})
        self.cards()

    def cards(self):
        """Each caption by its image's name. It keeps which can be edited, and the images' addresses."""
        answer = self.ui.ask("GET", f"/dataset/cards?{self.query}", x_visit=self.path)
        found = [[html.unescape(part) for part in each] for each in re.findall(CARD, answer.text)]
        self.editable = [name for name, _, field, _ in found if "readonly" not in field]
        self.images = {name: re.findall('src="([^"]*)"', top)[-1] for name, top, _, _ in found}
        return {name: text for name, _, _, text in found}

    def do(self, action, **form):
        answer = self.ui.ask("POST", f"/dataset/{action}?{self.query}", urlencode(form), x_visit=self.path)
        return json.loads(answer.text)

    def undo_all(self):
        while "error" not in (reply := self.do("undo")):
            assert "left so" not in reply["message"]
        assert reply["error"] == "There is nothing to undo."


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_an_untidy_dataset_is_shown_edited_and_undone_as_training_reads_it(ui, case):
    before = contents(folder := write_files(ui.folder / case.name, case.files))
    shown, page = ui.get("/dataset", path=case.name), Page(ui, case.name)
    if case.name.startswith("tar"):
        assert "000.tar" in shown.text and not page.cards()
        return
    if case.error:
        assert shown.status == 400 and all(word in shown.text for word in case.error)
        return
    cards = page.cards()
    for sample in latentsmith.open_dataset(folder):
        seen = Image.open(io.BytesIO(ui.ask("GET", page.images[sample.name]).data))
        assert cards[sample.name] == sample.caption and error(seen.resize((96, 64)), sample.image()) < 4
    assert page.editable or case.name.startswith(("csv", "jsonl"))
    for name in page.editable:
        cards[name] = page.do("caption", name=name, was=cards[name], text=f"é {name}")["caption"]
        assert cards[name] == f"é {name}"
    assert page.cards() == cards and read(folder)[0].items() <= cards.items()
    page.undo_all()
    assert contents(folder) == before


LAYOUTS = {
    "json": {"a.png": PNG, "a.json": '{"caption": "old"}'},
    "two files": {"a.png": PNG, "a.txt": "old", "a.caption": "older"},
    "behind an empty one": {"a.png": PNG, "a.txt": "", "a.caption": "old"},
    "shared": {"a.png": PNG, "a.jpg": PNG, "a.txt": "old", "a.png.caption": "older"},
    "apart": {"images/a.png": PNG, "captions/a.txt": "old"},
    "a token": {"a.png": PNG, "a.txt": "old hf_" + "x" * 34},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_caption_is_written_where_training_reads_it(ui, layout):
    before = contents(folder := write_files(ui.folder / layout, LAYOUTS[layout]))
    page, name = Page(ui, layout), next(iter(LAYOUTS[layout]))
    assert page.do("caption", name=name, was=page.cards()[name], text="new") == {"caption": "new"}
    assert read(folder)[0][name] == "new" and not read(folder)[1]
    assert page.do("caption", name=name, was="new", text="")["caption"] == read(folder)[0][name] == page.cards()[name]
    page.undo_all()
    assert contents(folder) == before


def test_no_caption_file_is_written_over_a_row_of_a_table(ui):
    files = {"a.png": PNG, "r.png": PNG, "metadata.csv": "file_name,reference,text\na.png,r.png,\n"}
    before = contents(folder := write_files(ui.folder / "rows", files))
    for path in ("rows", "rows/metadata.csv"):
        assert "in a table" in Page(ui, path).do("caption", name="a.png", was="", text="new")["error"]
    assert contents(folder) == before


def test_a_caption_may_be_removed_or_made_unreadable_meanwhile(ui):
    folder = write_files(ui.folder / "meanwhile", {"a.png": PNG, "a.txt": "old", "b.png": PNG})
    page, theirs = Page(ui, "meanwhile"), ("夕焼けの空と、海辺を歩いている猫の写真です。" * 3).encode("cp932")
    (folder / "a.txt").unlink()
    (folder / "b.txt").write_bytes(theirs)
    assert page.cards()["a.png"] == ""
    assert "UTF-8" in page.do("caption", name="b.png", was="", text="mine")["error"]
    assert (folder / "b.txt").read_bytes() == theirs


def test_an_edit_that_failed_is_not_in_the_way_of_undo(ui):
    before = contents(folder := write_files(ui.folder / "stuck", {"a.png": PNG, "b.png": PNG}))
    page = Page(ui, "stuck")
    page.do("caption", name="a.png", was="", text="first")
    (folder / ".b.txt.lock").mkdir()
    assert "error" in page.do("caption", name="b.png", was="", text="second")
    assert page.do("undo").get("message") == "Undid the caption of a.png."
    assert contents(folder) == before


def test_a_tag_is_found_with_its_comma_among_whole_words(ui):
    folder = write_files(ui.folder / "tags", {"a.png": PNG, "a.txt": "1girl, solo, solos, hat"})
    Page(ui, "tags").do("replace", find=", solo", new="", words="on")
    assert read(folder)[0] == {"a.png": "1girl, solos, hat"}


def test_findings_reach_the_images_of_a_kohya_project_and_of_two_tables(tmp_path):
    def view(name, files):
        folder = write_files(tmp_path.resolve() / name, files)
        listing = Listing(Workspace(folder), ".", Preprocessing.given())
        return DatasetView(listing, SimpleNamespace(result=latentsmith.check(folder)))

    files = {"img/2_cat/a.png": PNG, "img/2_cat/b.png": PNG, "img/2_cat/bad.png": "no"}
    project = view("project", files | {"reg/1_cat/c.png": encode(make_image(1))})
    assert "img/2_cat/bad.png" in project.filters["skipped"].names
    assert project.card(project.listing.named("img/2_cat/a.png")).remarks[0] == "Looks the same as img/2_cat/b.png"
    twice = view("twice", {"a.png": PNG} | dict.fromkeys(["metadata.csv", "more.csv"], "file_name,text\na.png,one\n"))
    assert twice.check.result["skipped"] and not twice.filters["skipped"].names


def test_captioning_that_was_stopped_can_be_undone(tmp_path, monkeypatch):
    monkeypatch.setattr("latentsmith.captioning.caption.Captioner", describer := Describer())
    before = contents(folder := write_files(tmp_path.resolve() / "photos", {"a.png": PNG, "b.png": PNG}))
    workspace, keywords = Workspace(folder.parent), {"source": str(folder), "batch_size": 1}
    spec = SimpleNamespace(workspace=workspace, subject=str(folder), keywords=keywords)
    with pytest.raises(StoppedError), jobs.job(None, lambda: bool(describer.seen)):
        TASKS["caption"](SimpleNamespace(spec=spec))
    assert (folder / "a.txt").exists()
    assert EditHistory(workspace, folder).undo() == ("captioning 1 by model", []) and contents(folder) == before


def test_a_dataset_is_offered_with_its_captions(ui):
    write_files(ui.folder / "hub", {"images/a.png": PNG, "metadata.csv": "file_name,text\nimages/a.png,one\n"})
    write_files(ui.folder / "split", LAYOUTS["apart"])
    offered = re.findall(r'href="/dataset\?path=((?:hub|split)[^"]*)"', ui.get("/").text)
    assert offered == ["hub", "split"]
