import bz2
import gzip
import json
import lzma
import os
import random
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from support.datasets import error, write_files
from support.messy import CLEAN, FIRST, IMAGES, JPG_A, JPG_B, TEXT_A, TEXT_B, A, B, pair, tar

import latentsmith
from latentsmith import LatentsmithError

BOTH = {"a.jpg": TEXT_A, "b.jpg": TEXT_B}


def read(source, **options):
    dataset = latentsmith.open_dataset(source, **options)
    return {s.name: s.caption for s in dataset}, {item.name: item.reason for item in dataset.skipped}


def test_no_captions_says_where_it_looked(tmp_path):
    with pytest.raises(LatentsmithError) as raised:
        read(write_files(tmp_path, IMAGES))
    assert all(word in str(raised.value) for word in (str(tmp_path), ".txt", "metadata.csv", "--trigger"))


def test_trigger(tmp_path):
    texts = {"b": "on a mat", "c": "a photo of [trigger] asleep", "d": "An OHWX cat", "e": "", "f": "ohwx cats"}
    files = {"a.jpg": JPG_A} | {k: v for name, text in texts.items() for k, v in pair(name, JPG_B, text).items()}
    assert [caption for _, caption in sorted(read(write_files(tmp_path, files), trigger="ohwx cat")[0].items())] == [
        *("ohwx cat", "ohwx cat, on a mat", "a photo of ohwx cat asleep"),
        *("An OHWX cat", "ohwx cat", "ohwx cat, ohwx cats"),
    ]


def test_kohya_repeats_and_fallback_caption(tmp_path):
    files = (
        {"10_sks sun/a.jpg": JPG_A} | pair("10_sks sun/b", JPG_B) | pair("2024_trip/c", JPG_B) | pair("01_x/d", JPG_B)
    )
    found = {s.name: (s.repeats, s.caption) for s in latentsmith.open_dataset(write_files(tmp_path, files))}
    assert found == {
        "10_sks sun/a.jpg": (10, "sks sun"),
        "10_sks sun/b.jpg": (10, TEXT_B),
        "2024_trip/c.jpg": (1, TEXT_B),
        "01_x/d.jpg": (1, TEXT_B),
    }


@pytest.mark.parametrize("pack", [lambda files: files, lambda files: {"0.tar": tar(files)}], ids=["folder", "tar"])
class TestInFoldersAndTars:
    def test_names_that_share_a_prefix_stay_apart(self, tmp_path, pack):
        found, skipped = read(write_files(tmp_path, pack(pair("a.b", JPG_A, "one") | pair("a.c", JPG_B, "two"))))
        assert (list(found.values()), skipped) == (["one", "two"], {})

    def test_whatever_is_left_out_is_named(self, tmp_path, pack):
        others = {
            "clip.mp4": b"x",
            "orphan.txt": b"x",
            "russian.jpg": JPG_B,
            "russian.txt": "закат над морем".encode("cp1251"),
        }
        found, skipped = read(write_files(tmp_path, pack(FIRST | others | {"Thumbs.db": b"x", "a_sd.npz": b"x"})))
        reasons = {name.removeprefix("0.tar/"): reason for name, reason in skipped.items()}
        assert len(found) == 1 and reasons.keys() == {"clip.mp4", "orphan.txt", "russian.jpg"}
        assert "UTF-8" in reasons["russian.jpg"]

    def test_a_caption_over_a_megabyte_is_refused_by_name(self, tmp_path, pack):
        found, skipped = read(
            write_files(tmp_path, pack(pair("a", JPG_A, "x" * 10**6) | pair("b", JPG_B, "x" * (10**6 + 1))))
        )
        [(name, reason)] = skipped.items()
        assert len(found) == 1 and name.endswith("b.jpg") and "b.txt" in reason and "1 MB" in reason

    @pytest.mark.parametrize("encoding", ["utf-16-be", "utf-16-le", "utf-32", "cp1252"])
    def test_caption_encodings(self, tmp_path, pack, encoding):
        found, _ = read(write_files(tmp_path, pack({"a.jpg": JPG_A, "a.txt": "un été\r\nà Paris".encode(encoding)})))
        assert list(found.values()) == ["un été\nà Paris"]


def test_links_and_pipes(tmp_path):
    write_files(tmp_path, FIRST | {"pipe.txt": "x", "gone.txt": "x"})
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "gone.jpg").symlink_to(tmp_path / "nowhere")
    os.mkfifo(tmp_path / "pipe.jpg")
    found, skipped = read(tmp_path)
    assert (list(found), sorted(skipped)) == (["a.jpg"], ["gone.jpg", "pipe.jpg"])


def test_patterns(tmp_path):
    shards = {f"tars/{index:03d}.tar": tar(pair("a", JPG_A, f"shard {index}")) for index in range(4)}
    write_files(tmp_path, shards | {f"odd [1] {{a,b}}/{name}": data for name, data in CLEAN.items()})
    assert list(read(f"{tmp_path}/tars/{{001..002}}.tar")[0].values()) == ["shard 1", "shard 2"]
    assert len(read(f"{tmp_path}/tars/*.tar")[0]) == 4
    assert len(read(f"{tmp_path}/**")[0]) == 6
    assert read(tmp_path / "odd [1] {a,b}") == (BOTH, {})
    assert read(tmp_path / "odd [1] {a,b}/a.jpg") == ({"a.jpg": TEXT_A}, {})
    assert read(f"{tmp_path}/odd*/b.jpg") == ({"odd [1] {a,b}/b.jpg": TEXT_B}, {})
    for source, words in [
        ("tars/{003..004}.tar", "004.tar does not exist"),
        ("*.png", "Nothing matches"),
        ("no", "not exist"),
    ]:
        with pytest.raises(LatentsmithError, match=words):
            read(f"{tmp_path}/{source}")


TABLES = {
    "tabs": f"image\tcaption\na.jpg\t{TEXT_A}\nb.jpg\t{TEXT_B}\n",
    "no quotes": f"file_name,text\na.jpg,{TEXT_A}\nb.jpg,{TEXT_B}\n",
    "padding": f'File Name , Caption\r\n a.jpg , {TEXT_A}\r\nb.jpg, "{TEXT_B}"\r\n',
    "excel": f"sep=;\nid;prompt;path;\n1;{TEXT_A};a.jpg;\n2;{TEXT_B};./b.jpg;\n".encode("utf-16"),
    "old mac": f'file_name,text\ra.jpg,{TEXT_A}\rb.jpg,"{TEXT_B}"\r',
    "other machine": f'file_name,text\nC:\\Users\\x\\A.JPG,{TEXT_A}\n/home/x/b.jpg,"{TEXT_B}"\n',
    "no extensions": f'file_name,text\na,{TEXT_A}\nfile_name,text\nb,"{TEXT_B}"\n',
}


@pytest.mark.parametrize("kind", TABLES)
def test_tables_as_people_save_them(tmp_path, kind):
    write_files(tmp_path, IMAGES | {"Metadata.CSV": TABLES[kind]})
    assert read(tmp_path) == read(tmp_path / "Metadata.CSV") == (BOTH, {})


def test_cells_keep_their_text(tmp_path):
    table = 'file_name,text\na.jpg,"café, ""noir""\nNA"\nb.jpg,007\n'.encode("cp1252")
    assert read(write_files(tmp_path, IMAGES | {"metadata.csv": table}))[0] == {
        "a.jpg": 'café, "noir"\nNA',
        "b.jpg": "007",
    }


def test_an_open_quote_does_not_swallow_rows_in_silence(tmp_path):
    write_files(tmp_path, IMAGES | {"metadata.csv": 'file_name,text\na.jpg,"open\nb.jpg,second\n'})
    with pytest.raises(LatentsmithError, match=r"metadata\.csv.*never closed, on line 2"):
        read(tmp_path)


def test_bad_rows_and_unlisted_pictures_are_named(tmp_path):
    rows = [{"file_name": "a.jpg", "text": [TEXT_A, "another"]}, {"file_name": "c.jpg", "text": "x" * (10**6 + 1)}]
    rows += [{"file_name": "d.jpg", "text": None}, {"text": "no picture"}]
    lines = "\n".join([*map(json.dumps, rows), "{broken"])
    found, skipped = read(write_files(tmp_path, IMAGES | {"c.jpg": JPG_A, "d.jpg": JPG_A, "metadata.jsonl": lines}))
    assert found == {"a.jpg": TEXT_A}
    assert skipped.keys() == {"b.jpg", "c.jpg", "d.jpg", "metadata.jsonl line 4", "metadata.jsonl line 5"}
    assert "not listed" in skipped["b.jpg"] and "1 MB" in skipped["c.jpg"]


@pytest.mark.parametrize(
    ("name", "pictures"),
    [
        ("metadata.parquet", {"file_name": ["a.jpg", "b.jpg"]}),
        ("train-0.parquet", {"image": [JPG_A, JPG_B], "file_name": ["gone.jpg", "gone.jpg"]}),
        ("train-0.parquet", {"image": [{"bytes": JPG_A, "path": "x"}, {"bytes": JPG_B, "path": None}]}),
    ],
)
def test_parquet(tmp_path, name, pictures):
    write_files(tmp_path, {} if "image" in pictures else IMAGES)
    pyarrow.parquet.write_table(pyarrow.table(pictures | {"text": [TEXT_A, TEXT_B]}), tmp_path / name)
    for sample, wanted in zip(latentsmith.open_dataset(tmp_path), (A, B), strict=True):
        assert sample.caption == wanted.caption and error(sample.image(), wanted.pixels) < wanted.tolerance
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-20])
    with pytest.raises(LatentsmithError, match="truncated"):
        read(tmp_path)


@pytest.mark.parametrize("seed", range(5))
def test_tar_members_in_any_order(tmp_path, seed):
    members = [item for index in range(8) for item in pair(f"x/img.{index}", JPG_A, str(index)).items()]
    members += [("y/0.image.jpg", JPG_B), ("y/0.caption.txt", b"0"), ("x/img.3.json", b'{"width": 96}')]
    random.Random(seed).shuffle(members)
    found, _ = read(write_files(tmp_path, {"t.tar": tar(dict(members))}))
    assert found == {f"t.tar/x/img.{index}.jpg": str(index) for index in range(8)} | {"t.tar/y/0.image.jpg": "0"}


@pytest.mark.parametrize(
    ("suffix", "compress"), [("", bytes), (".gz", gzip.compress), (".bz2", bz2.compress), (".xz", lzma.compress)]
)
def test_a_tar_cut_anywhere_is_an_error(tmp_path, suffix, compress):
    whole, path = compress(tar(CLEAN)), tmp_path / f"t.tar{suffix}"
    path.write_bytes(whole)
    assert len(read(path)[0]) == 2
    end = len(whole) if suffix else len(whole.rstrip(b"\0")) + 512
    for length in [*range(0, end, 256), end - 1]:
        path.write_bytes(whole[:length])
        with pytest.raises(LatentsmithError, match=r"t\.tar.* truncated"):
            read(path)


def test_a_tar_is_streamed(tmp_path):
    def peak(count):
        members = {k: v for index in range(count) for k, v in pair(f"{index:05d}", JPG_A).items()}
        dataset = latentsmith.open_dataset(write_files(tmp_path / str(count), {"t.tar": tar(members)}))
        tracemalloc.start()
        assert sum(1 for _ in dataset.scan()) == count
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(2000) < 1.3 * peak(200)


def test_patterns_keep_the_rules_of_folders(tmp_path):
    table = f"file_name,text\na.jpg,{TEXT_A}\nb.jpg,{TEXT_B}\n"
    ours = {"run/.latentsmith-run": b"", "run/previews/step-000000-0.jpg": JPG_A, ".ipynb_checkpoints/a.jpg": JPG_A}
    write_files(
        tmp_path, IMAGES | ours | {"metadata.csv": table, f"cache/text/{'0' * 32}/commits/torn.parquet": b"PAR1"}
    )
    for pattern in ("", "*", "*.jpg", "**/*.jpg", "**"):
        assert read(f"{tmp_path}/{pattern}", trigger="a") == (BOTH, {})
    assert read(f"{tmp_path}/b*.jpg") == ({"b.jpg": TEXT_B}, {})
    assert "run/c.jpg" in read(write_files(tmp_path, pair("run/c", JPG_A)))[0]


def test_a_camera_folder_is_not_a_number_of_repeats(tmp_path):
    [sample] = latentsmith.open_dataset(write_files(tmp_path, {"DCIM/100_FUJI/a.jpg": JPG_A}), trigger="ohwx")
    assert (sample.caption, sample.repeats) == ("ohwx", 1)


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": "right", "credits.csv": "file,description\na.jpg,by somebody\n"},
        {"a.txt": "right", "metadata.csv": "file_name,text\na.jpg,\n"},
        {"a.txt": "", "a.caption": "right"},
        {"metadata.jsonl": '{"file_name": "a.jpg", "text": NaN, "prompt": "", "description": "right"}'},
        {"tables/metadata.csv": "file_name,text\n../a.jpg,right\n"},
    ],
)
def test_the_caption_that_says_something_wins_once(tmp_path, files):
    dataset = latentsmith.open_dataset(write_files(tmp_path, {"a.jpg": JPG_A} | files), trigger="right")
    assert [(sample.name, sample.caption) for sample in dataset] == [("a.jpg", "right")]
    assert read(tmp_path) == ({"a.jpg": "right"}, {})


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"x.csv": "image,text\na.jpg,one\n", "x.jsonl": '{"image": "a.jpg", "text": "two"}'}, "listed again"),
        ({"metadata.csv": "image,text\n/old/cats/a.jpg,one\n/old/dogs/a.jpg,two\n"}, "may not be the same"),
        ({"a.txt": "one", "b.jpg": JPG_B, "b.txt": "a photo of my cat, кот".encode("cp1251")}, "UTF-8"),
        ({"a.txt": "one", ".trashed.jpg": JPG_B}, "hidden"),
    ],
)
def test_doubtful_samples_are_named(tmp_path, files, words):
    found, skipped = read(write_files(tmp_path, {"a.jpg": JPG_A} | files))
    assert found == {"a.jpg": "one"} and [words in reason for reason in skipped.values()] == [True]


def test_odd_names_and_hard_links_are_samples(tmp_path):
    write_files(
        tmp_path, pair("...and more", JPG_A, "one") | {"metadata.csv": "image,text\na.jpg,two\n", "b.txt": "three"}
    )
    for name in ("a.jpg", "b.jpg"):
        os.link(tmp_path / "...and more.jpg", tmp_path / name)
    assert sorted(read(tmp_path)[0].values()) == ["one", "three", "two"]


@pytest.mark.parametrize(
    "table", ['id,image,text\n1,a,"open\n2,b,second\n', 'id,image,text\n1,a.jpg,"open\n2,b.jpg,"x"\n']
)
def test_an_open_quote_is_caught_in_any_column(tmp_path, table):
    with pytest.raises(LatentsmithError, match="never closed, on line 2"):
        read(write_files(tmp_path, IMAGES | {"metadata.csv": table}))


def test_zeros_in_a_tar_are_not_taken_for_its_end(tmp_path):
    first, second = tar(FIRST), tar(pair("b", JPG_B))
    assert len(read(write_files(tmp_path, {"t.tar": first + second}))[0]) == 2
    for damaged in (first + bytes(512) + second[512:], first + bytes(2**21)):
        with pytest.raises(LatentsmithError, match="truncated or damaged"):
            read(write_files(tmp_path, {"t.tar": damaged}))


def test_a_tar_does_not_borrow_another_pictures_caption(tmp_path):
    found, skipped = read(write_files(tmp_path, {"t.tar": tar(FIRST | {"IMG.1.jpg": JPG_B, "IMG.2.txt": b"x"})}))
    assert (list(found), sorted(skipped)) == (["t.tar/a.jpg"], ["t.tar/IMG.1.jpg", "t.tar/IMG.2.txt"])
