"""The Datasets screens, in a browser. What an edit did is read back as training reads it."""

import io
import os
import re
from contextlib import contextmanager

import pytest
from PIL import Image
from support import captioners
from support.datasets import encode, error, make_image, read, tar, write_files, write_photos
from support.pages import chromium  # noqa: F401
from support.runs import contents
from support.servers import wait_until
from support.ui import Interface, expect, follow, press

pytestmark = pytest.mark.browser
MARKUP = "</textarea><img src=x onerror=alert(1)> {{ 7 * 7 }} & co"
PNG = encode(make_image(0))


@pytest.fixture(scope="module")
def ui(tmp_path_factory):
    with Interface(tmp_path_factory.mktemp("datasets") / "work").running() as running:
        yield running
        assert not running.has_torch()


@contextmanager
def opened(ui, browser, name):
    """With no check, which would cost a process."""
    with ui.page(browser, "/runs") as page:
        page.route(re.compile("/dataset/check"), lambda route: route.fulfill(json={}))
        page.goto(f"/dataset?path={name}")
        yield page


def caption(page, name):
    return page.get_by_role("textbox", name=f"The caption of {name}", exact=True)


def names(page):
    return page.locator(".card .name > span")


def pixels(ui, image):
    return Image.open(io.BytesIO(ui.ask("GET", image.get_attribute("src")).data))


def test_a_dropped_folder_is_checked_and_its_findings_are_filters(ui, browser, tmp_path):
    files = {"wide.png": encode(make_image(1, (900, 90))), "wide.txt": MARKUP, "broken.jpg": "no", "clip.MOV": ""}
    files |= {"copy.png": encode(make_image(0, (128, 128))), ".DS_Store": ""}
    folder = write_files(write_photos(tmp_path / "holiday", 2, [(64, 64)]), files)
    with ui.page(browser) as page:
        expect(page.get_by_role("button", name="Try the starter")).to_be_visible()
        page.locator("input[webkitdirectory]").set_input_files(folder)
        expect(page.locator(".toast")).to_contain_text("Copied 8 of 9 files.\nclip.MOV is a video.")
        assert contents(ui.folder / "datasets/holiday") == {
            name: data for name, data in contents(folder).items() if name not in ("clip.MOV", ".DS_Store")
        }
        expect(caption(page, "wide.png")).to_have_value(MARKUP)
        wanted = {"duplicate": ["0.png", "copy.png"], "cropped": ["wide.png"], "no-caption": ["copy.png"]}
        for key, shown in (wanted | {"skipped": ["broken.jpg"]}).items():
            page.click(f"#filter-{key}")
            expect(names(page)).to_have_text(shown)
        expect(page.locator(".card")).to_contain_text("is damaged")

        page.click("#filter-cropped")
        page.click("#view summary")
        page.select_option("#pick-model", "starter")
        page.fill("#field-trigger", "ohwx")
        page.keyboard.press("Tab")
        expect(page.locator(".trained")).to_have_text(f"Trained as: ohwx, {MARKUP}")
        expect(page.locator(".card img")).to_have_attribute("src", re.compile("resolution%22%3A64"))
        seen = pixels(ui, page.locator(".card img"))
        assert seen.width < 5.1 * seen.height and 0.85 * 64**2 <= seen.width * seen.height <= 64**2
        half = 45 * seen.width / seen.height
        assert error(seen, make_image(1, (900, 90)).resize(seen.size, box=(450 - half, 0, 450 + half, 90))) < 3

        write_files(ui.folder / "datasets/holiday", {"later.png": encode(make_image(5))})
        press(page, "Check again")
        expect(page.locator("#filter- b")).to_have_text("6")

        follow(page, "Datasets")
        expect(page.locator(".shelf a")).to_have_attribute("href", re.compile("model=starter&trigger=ohwx"))


def test_dropped_images_keep_their_captions_and_replace_none(ui, browser):
    folder = write_files(ui.folder / "dropped", {"image.png": PNG, "image.txt": "the first"})
    files = {"image.txt": b"the second", "image.png": encode(make_image(1))}
    drop = """(files) => {
      const dataTransfer = new DataTransfer();
      for (const name in files) dataTransfer.items.add(new File([new Uint8Array(files[name])], name));
      document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
    }"""
    with opened(ui, browser, "dropped") as page:
        page.evaluate(drop, {name: list(data) for name, data in files.items()})
        expect(caption(page, "image-2.png")).to_have_value("the second")
    assert read(folder) == ({"image.png": "the first", "image-2.png": "the second"}, {})


def test_captions_are_edited_from_the_keyboard_and_undone_to_the_byte(ui, browser):
    odd = os.fsdecode(b"e<b>\xff.png")
    files = {"a.png": PNG, "a.txt": "caf\xe9 au lait, in Paris\r\n".encode("utf-16"), "b.png": PNG, "b.caption": "old"}
    folder = write_files(ui.folder / "typed", files | {"c.png": PNG, "d.jpg": PNG, "d.png": PNG, odd: PNG})
    before = contents(folder)
    with opened(ui, browser, "typed") as page:
        caption(page, "a.png").focus()
        for keys in ("End", " at dawn", "Enter", " and new", "Enter", "dropped", "Escape", "Alt+x", "Enter"):
            page.keyboard.press(keys) if keys[0].isupper() else page.keyboard.type(keys)
        for text in (MARKUP, "", "last"):
            page.keyboard.type(text)
            page.keyboard.press("Enter")
        expect(page.locator("#undo button")).to_have_attribute("title", re.compile("caption of e<b>"))
        wanted = {"a.png": "café au lait, in Paris at dawn", "b.png": "old and new", "d.jpg": MARKUP}
        captions, skipped = read(folder)
        assert captions == wanted | {"e<b>\\udcff.png": "last"} and list(skipped) == ["c.png", "d.png"]
        assert "left out" in read(folder, trigger="x")[1]["c.png"] and not (folder / "b.txt").exists()
        assert pixels(ui, page.locator(".card img").last).size == (384, 384)

        for _ in range(5):
            with page.expect_response(re.compile("/dataset/undo")):
                page.keyboard.press("Control+z")
            expect(page.locator("#undo")).not_to_have_attribute("aria-busy", "true")
        expect(page.locator("#undo button")).to_be_disabled()
        expect(caption(page, "b.png")).to_have_value("old")
    assert contents(folder) == before


def test_a_caption_that_changed_on_the_disk_is_not_overwritten(ui, browser):
    folder = write_files(ui.folder / "shared", {"a.png": PNG, "a.txt": "old", "b.png": PNG})
    with opened(ui, browser, "shared") as page:
        for name, choice, kept in (("a", "Use the file's", "theirs"), ("b", "Keep mine", "mine")):
            caption(page, f"{name}.png").fill("mine")
            (folder / f"{name}.txt").write_text("theirs")
            page.keyboard.press("Enter")
            expect(page.locator(".conflict")).to_contain_text("The file now says: theirs")
            assert (folder / f"{name}.txt").read_text() == "theirs"
            press(page, choice)
            expect(caption(page, f"{name}.png")).to_have_value(kept)
        expect(page.locator("#undo button")).to_be_enabled()
        assert read(folder)[0] == {"a.png": "theirs", "b.png": "mine"}
        (folder / "b.txt").write_text("theirs again")
        press(page, "Undo")
        expect(page.locator(".toast").last).to_contain_text("left so: b.txt")
        expect(caption(page, "b.png")).to_have_value("theirs again")


def test_what_is_typed_stays_with_its_image_when_the_list_changes(ui, browser):
    folder = write_files(ui.folder / "moving", {"b.png": PNG, "c.png": PNG})
    with opened(ui, browser, "moving") as page:
        caption(page, "b.png").press_sequentially("half")
        write_files(folder, {"a.png": PNG})
        page.evaluate("import('/static/server.js').then(({ refresh }) => refresh(true))")
        expect(names(page)).to_have_text(["a.png", "b.png", "c.png"])
        page.keyboard.type(" and half")
        expect(caption(page, "b.png")).to_have_value("half and half")

        (folder / "b.txt").write_text("theirs")
        page.fill("#search", "c.png")
        expect(names(page)).to_have_text(["b.png", "c.png"])
        press(page, "Keep mine")
        expect(page.locator("#undo button")).to_be_enabled()
        expect(page.locator(".toast")).to_have_count(0)
    assert read(folder)[0] == {"b.png": "half and half"}


def test_a_caption_is_saved_when_the_server_is_back_and_before_a_link_is_followed(ui, browser):
    folder, saving = write_files(ui.folder / "away", {"a.png": PNG, "b.png": PNG}), re.compile("/dataset/caption")
    with opened(ui, browser, "away") as page:
        page.route(saving, lambda route: route.abort(), times=1)
        caption(page, "a.png").fill("first")
        page.keyboard.press("Enter")
        expect(page.locator("#undo button")).to_be_enabled()
        page.keyboard.type("x")
        for _ in range(2):  # One too many is no wish to undo the last caption.
            page.keyboard.press("Control+z")

        held = []
        page.route(saving, lambda route: held.append(route))
        page.keyboard.type("second")
        with page.expect_request(saving):
            page.get_by_role("link", name="Runs").click(no_wait_after=True)
        expect(caption(page, "b.png")).to_have_value("second")
        held[0].continue_()
        page.wait_for_url("/runs")
    assert read(folder)[0] == {"a.png": "first", "b.png": "second"}


def test_a_mistake_in_the_view_leaves_its_form_to_mend_it(ui, browser):
    write_files(ui.folder / "mistaken", {"a.png": PNG})
    with opened(ui, browser, "mistaken") as page:
        page.click("#view summary")
        page.fill("#field-references", "nowhere")
        page.keyboard.press("Tab")
        expect(page.locator(".toast")).to_contain_text("nowhere is not one")
        expect(page.locator("#field-references")).to_have_value("nowhere")
        assert "nowhere" not in page.url


def test_words_are_replaced_and_images_left_out_among_those_shown(ui, browser):
    files = {"a.txt": "A Girl, girlish", "b.txt": "a girl outside", "c.txt": "a boy outside", "shard.tar": tar({})}
    files |= {"t/metadata.csv": "file_name,text\nd.png,a girl in a table\n"}
    folder = write_files(ui.folder / "words", files | dict.fromkeys(["a.png", "b.png", "c.png", "t/d.png"], PNG))
    with opened(ui, browser, "words") as page:
        expect(page.locator("#notices")).to_contain_text("shard.tar")
        expect(caption(page, "t/d.png")).not_to_be_editable()
        press(page, "Find and replace")
        page.fill("#find", "girl")
        page.fill("#new", r"wo\1man")
        page.keyboard.press("Enter")
        expect(page.locator(".toast")).to_contain_text("Replaced in 2 captions. Not where the caption is in a table")
        expect(caption(page, "a.png")).to_have_value(r"A wo\1man, girlish")

        page.keyboard.press("/")
        page.keyboard.type("OUTSIDE")
        press(page, "Leave out these 2")
        expect(page.locator(".card.out")).to_have_count(2)
        page.fill("#search", "")
        press(page, "Leave out t/d.png")
        expect(page.locator("#filter-left-out b")).to_have_text("3")
        assert read(folder)[0] == {"a.png": r"A wo\1man, girlish"} and read(folder / "t")[0] == {}
        page.click("#filter-left-out")
        press(page, "Put these 3 back")
        expect(page.locator("#filter-left-out b")).to_have_text("0")
    assert len(read(folder)[0]) == 4 and not list(folder.rglob(".*"))


def test_edit_pairs_are_shown_together(ui, browser):
    write_photos(ui.folder / "edits/after", 2, [(96, 64)])
    write_files(ui.folder / "edits/before", {f"{n}.png": encode(make_image(7 + n, (96, 64))) for n in range(2)})
    with opened(ui, browser, "edits/after") as page:
        follow(page, "Show them as edit pairs")
        expect(page.locator(".card img")).to_have_count(4)
        for image, seed in zip(page.locator(".card img").all(), (7, 0, 8, 1), strict=True):
            assert error(pixels(ui, image).resize((96, 64)), make_image(seed, (96, 64))) < 5
        follow(page, "Train on these")
        expect(page.locator("#field-references")).to_have_value("edits/before")


def test_only_the_images_near_the_window_are_in_the_page(ui, browser):
    write_files(ui.folder / "many", {f"{number:03d}.png": PNG for number in range(600)})
    with opened(ui, browser, "many") as page:
        caption(page, "059.png").fill("the last of a block")
        page.keyboard.press("Enter")
        expect(caption(page, "060.png")).to_be_focused()
        wait_until((ui.folder / "many/059.txt").exists, "the caption")
        page.evaluate("scrollTo(0, document.body.scrollHeight)")
        expect(caption(page, "599.png")).to_be_in_viewport()
        expect(caption(page, "000.png")).to_have_count(0)
        assert page.locator(".card").count() <= 180


def test_a_model_captions_the_rest_and_that_can_be_undone(ui, browser):
    captioners.write_qwen3_vl(ui.folder / "captioner")
    files = {"a.png": PNG, "a.txt": "mine", "b.png": PNG, "c.png": PNG, ".latentsmith-left-out": "c.png\n"}
    before = contents(folder := write_files(ui.folder / "bare", files))
    with opened(ui, browser, "bare") as page:
        press(page, "Caption the rest")
        page.fill("#caption-field-trigger", "ohwx")
        page.click("#captioning summary")
        page.fill("#caption-field-model", "captioner")
        page.keyboard.press("Enter")
        expect(page.locator("#captioned")).to_contain_text("wrote 1 caption")
        expect(caption(page, "b.png")).to_have_value(re.compile("ohwx"))
        assert read(folder)[0]["a.png"] == "mine" and not (folder / "c.txt").exists()
        press(page, "Undo")
        expect(caption(page, "b.png")).to_have_value("")
    assert contents(folder) == before
