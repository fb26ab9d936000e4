"""The list of images that a folder leaves out."""

import fsspec
import pytest
from support.datasets import encode, make_image, read, write_files

import latentsmith
from latentsmith import LatentsmithError

LIST, PNG = ".latentsmith-left-out", encode(make_image(0))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_its_images_are_skipped_by_name_wherever_their_captions_are(tmp_path, encoding):
    images = dict.fromkeys(["a.png", "Café.png", "inner/a.png", "inner/b.png", "inner/c.png"], PNG)
    table = "file_name,text\ninner/a.png,one\ninner/b.png,two\n"
    lists = {LIST: "CAFÉ.png\r\n\r\ngone.png\r\n".encode(encoding), f"inner/{LIST}": "a.png\nc.png"}
    write_files(tmp_path, images | lists | {"rows.csv": table, "inner/c.txt": "three"})
    captions, skipped = read(tmp_path, trigger="x")
    assert captions == {"a.png": "x", "inner/b.png": "x, two"}
    assert sorted(skipped) == ["Café.png", "inner/a.png", "inner/c.png"] and all(LIST in r for r in skipped.values())


def test_it_is_read_again_for_each_dataset_and_refused_if_it_is_no_text(photos):
    assert len(read(photos)[0]) == 4
    write_files(photos, {LIST: "0.png\n"})
    assert latentsmith.check(photos)["samples"] == 3
    write_files(photos, {LIST: PNG})
    with pytest.raises(LatentsmithError, match=LIST):
        read(photos)


def test_one_in_a_bucket_is_named_as_not_read(tmp_path):
    fsspec.filesystem("memory").pipe({f"{tmp_path}/a.png": PNG, f"{tmp_path}/{LIST}": b"a.png"})
    dataset = latentsmith.open_dataset(f"memory://{tmp_path}", trigger="x")
    assert len(list(dataset)) == 1 and LIST in dataset.notes[0]
