import gzip
from collections import Counter
from pathlib import Path

import pytest

from cuecheck import InputError, load_images
from cuecheck.data import published
from cuecheck.data.loading import load_like, training_images

import helpers


def write(name, text=""):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def touch(*names):
    for name in names:
        write(name)


def labels(data):
    return [data.class_names[label] for label in data.table["label"]]


def values(data, name):
    known = data.attribute_values[name]
    return [known[code] if code >= 0 else "" for code in data.table[f"attribute:{name}"]]


def files(data, column="path"):
    """As seen from the working folder."""
    here = Path.cwd().resolve()
    return [
        p and (data.root / p).resolve().relative_to(here).as_posix() for p in data.table[column]
    ]


def units(data):
    found = data.table["unit"].tolist()
    return [found.index(unit) for unit in found]


BIRDS = """img_id,img_filename,y,split,place,place_filename
1,001.Albatross/a.jpg,1,2,1,/o/ocean/1.jpg
2,001.Albatross/b.jpg,1,0,0,/b/bamboo/2.jpg
3,009.Blackbird/c.jpg,0,2,1,/o/ocean/3.jpg
4,009.Blackbird/d.jpg,0,1,0,/b/bamboo/4.jpg
5,009.Blackbird/e.jpg,0,2,0,/b/bamboo/5.jpg
"""


@pytest.fixture
def birds():
    write("w/metadata.csv", BIRDS)
    touch(*(f"w/{line.split(',')[1]}" for line in BIRDS.splitlines()[1:]))


@pytest.mark.usefixtures("birds")
@pytest.mark.parametrize(
    ("source", "split"), [("w", "test"), (".", "test"), ("w/metadata.csv", "2")]
)
def test_waterbirds(source, split):
    data = load_images(source, split=split)
    assert files(data)[:2] == ["w/001.Albatross/a.jpg", "w/009.Blackbird/c.jpg"]
    assert labels(data) == ["waterbird", "landbird", "landbird"]
    assert data.class_order == ("landbird", "waterbird")
    assert list(data.attribute_values) == ["place"]
    assert values(data, "place") == ["water", "water", "land"]
    assert "Waterbirds" in data.notes[0]
    assert files(training_images(data)) == ["w/001.Albatross/b.jpg"]
    assert training_images(load_images(source, split="0")) is None


@pytest.mark.usefixtures("birds")
def test_columns_outrank_waterbirds():
    columns = {"path": "img_filename", "label": "y"}
    data = load_images("w/metadata.csv", split="test", columns=columns)
    assert (labels(data), data.class_order) == (["1", "0", "0"], ())
    assert labels(load_images("w", split="validation", columns={"label": "place"})) == ["land"]
    write("own.csv", "img_filename,y,split,place\na.jpg,gull,spring,pier\n")
    assert labels(load_images("own.csv", columns=columns)) == ["gull"]


def test_bad_waterbirds():
    write("metadata.csv", BIRDS)
    with pytest.raises(InputError, match="splits 'test', 'train', 'val'"):
        load_images(".")
    write("metadata.csv", BIRDS.replace("c.jpg,0", "c.jpg,2"))
    with pytest.raises(InputError, match=r"line 4: y is '2'\. Write 0 or 1"):
        load_images(".", split="test")
    Path("cut.csv.gz").write_bytes(gzip.compress(BIRDS.encode())[:-20])
    with pytest.raises(InputError, match=r"cut\.csv\.gz is not gzipped"):
        load_images("cut.csv.gz")


@pytest.mark.parametrize(
    ("split", "counts"),
    [
        ("train", [3525, 186, 54, 1030]),
        ("1", [452, 452, 147, 148]),
        ("test", [2255] * 2 + [642] * 2),
    ],
)
def test_the_groups_of_waterbirds(split, counts):
    table = helpers.REFERENCE_DATA / "waterbirds_metadata.csv.gz"
    if not table.exists():
        pytest.skip("needs the reference data; see CUECHECK_DATA in docs/scorecard.md")
    data = load_images(table, split=split)
    found = Counter(zip(labels(data), values(data, "place"), strict=True))
    assert [
        found[bird, place] for bird in data.class_order for place in ("land", "water")
    ] == counts


FACES = "3\n5_o_Clock_Shadow Blond_Hair Male \n1.jpg -1  1 -1\n2.jpg  1 -1  1\n3.jpg -1 -1 -1\n"
PARTS = "3.jpg 2\n2.jpg 0\n1.jpg 2\n"
PEOPLE = "1.jpg 77\n2.jpg 5\n3.jpg 77\n"
HAIR = {"label": "Blond_Hair"}
CELEBA = {
    "flat": {
        "c/list_attr_celeba.txt": FACES,
        "c/list_eval_partition.txt": PARTS,
        "c/identity_CelebA.txt": PEOPLE,
        "c/img_align_celeba/1.jpg": "",
    },
    "official": {
        "c/Anno/list_attr_celeba.txt": FACES,
        "c/Eval/list_eval_partition.txt": PARTS,
        "c/Anno/identity_CelebA.txt": PEOPLE,
        "c/Img/img_align_celeba/1.jpg": "",
    },
    "kaggle": {
        "c/list_attr_celeba.csv": "image_id,5_o_Clock_Shadow,Blond_Hair,Male\n"
        "1.jpg,-1,1,-1\n2.jpg,1,-1,1\n3.jpg,-1,-1,-1\n",
        "c/list_eval_partition.csv": "image_id,partition\n" + PARTS.replace(" ", ","),
        "c/identity_CelebA.txt": PEOPLE,
        "c/img_align_celeba/img_align_celeba/1.jpg": "",
    },
}


@pytest.mark.parametrize("copy", CELEBA)
def test_celeba(copy):
    for name, text in CELEBA[copy].items():
        write(name, text)
    table, *_, image = CELEBA[copy]
    for source in ("c", table):
        data = load_images(source, split="test", columns=HAIR | {"attribute": "Male"})
        assert files(data) == [image, image.replace("1.jpg", "3.jpg")]
        assert labels(data) == ["Blond_Hair", "not Blond_Hair"]
        assert data.class_order == ("not Blond_Hair", "Blond_Hair")
        assert values(data, "male") == ["not Male", "not Male"]
        assert units(data) == [0, 0]
        assert values(training_images(data), "male") == ["Male"]
        assert labels(load_like(Path(source), data, "train")) == ["not Blond_Hair"]


def test_all_of_celeba_needs_its_splits(monkeypatch):
    write("list_attr_celeba.txt", FACES)
    monkeypatch.setattr(published, "_CELEBA_TRAINING", 2)
    with pytest.raises(InputError, match="lists training and test images"):
        load_images(".", columns=HAIR)
    assert len(load_images(".", columns=HAIR, split="all")) == 3


def test_celeba_says_what_it_lacks():
    write("list_attr_celeba.txt", FACES)
    data = load_images(".", columns=HAIR)
    assert (len(data), data.attribute_values) == (3, {})
    assert "every row is used" in data.notes[1]
    assert "--column attribute=Male" in data.notes[2]
    with pytest.raises(InputError, match='no list_eval_partition file for split="test"'):
        load_images(".", columns=HAIR, split="test")


@pytest.mark.parametrize(
    ("faces", "parts", "columns", "message"),
    [
        (FACES, PARTS, {}, "NAME}, from '5_o_Clock_Shadow', 'Blond_Hair', 'Male'"),
        (FACES, PARTS, {"label": "Blonde_Hair"}, "Did you mean 'blond_hair'"),
        (FACES.replace("2.jpg  1", "2.jpg"), PARTS, HAIR, "line 4: 3 values where 4 are due"),
        (FACES.replace("-1  1", "-1  7"), PARTS, HAIR, "line 3: Blond_Hair is '7'"),
        (FACES, PARTS[8:], HAIR, r"partition\.txt has no line for 3\.jpg"),
        ("", PARTS, HAIR, "does not start with the names"),
    ],
)
def test_bad_celeba(faces, parts, columns, message):
    write("c/list_attr_celeba.txt", faces)
    write("c/list_eval_partition.txt", parts)
    with pytest.raises(InputError, match=message):
        load_images("c", columns=columns, split="test")


ONE_HOT = "image,MEL,NV,BCC,UNK\nISIC_1,0.0,1.0,0.0,0.0\nISIC_2,0.0,0.0,1.0,0.0\nISIC_3,0,1,0,0\n"
LESIONS = [f"i/ISIC_2019_Training_Input/ISIC_{number}.jpg" for number in (1, 2, 3)]
TRUTH = "i/ISIC_2019_Training_GroundTruth.csv"


@pytest.mark.parametrize("source", ["i", TRUTH])
def test_isic_2019(source):
    write(TRUTH, ONE_HOT)
    write(
        "i/ISIC_2019_Training_Metadata.csv",
        "image,age_approx,anatom_site_general,lesion_id,sex\n"
        "ISIC_3,55.0,head/neck,L1,male\nISIC_2,,,,female\nISIC_1,30.0,palms/soles,L1,male\n",
    )
    touch(*LESIONS, "isic_2018/ISIC_1.jpg")
    data = load_images(source)
    assert (files(data), labels(data)) == (LESIONS, ["NV", "BCC", "NV"])
    assert data.class_order == ("MEL", "NV", "BCC")
    assert units(data) == [0, 1, 0]
    assert values(data, "site") == ["palms/soles", "", "head/neck"]
    assert list(data.attribute_values) == ["sex", "site"]
    aged = load_images(source, columns={"attribute": "age:50"})
    assert values(aged, "age") == ["<50", "", ">=50"]


def test_isic_2018_keeps_its_images_beside_the_tables_folder():
    for split, number in (("Training", 1), ("Test", 2)):
        name = f"ISIC2018_Task3_{split}"
        write(f"i/{name}_GroundTruth/{name}_GroundTruth.csv", f"image,MEL,NV\nISIC_{number},1,0\n")
        touch(f"i/{name}_Input/ISIC_{number}.jpg")
    write("i/ISIC2018_Task3_Training_LesionGroupings.csv", "image,lesion_id\nISIC_1,HAM_1\n")
    table = "i/ISIC2018_Task3_Test_GroundTruth/ISIC2018_Task3_Test_GroundTruth.csv"
    for data in (load_images("i", split="test"), load_images(table)):
        assert files(data) == ["i/ISIC2018_Task3_Test_Input/ISIC_2.jpg"]
        train = training_images(data)
        assert files(train) == ["i/ISIC2018_Task3_Training_Input/ISIC_1.jpg"]
        assert "Each lesion_id is a unit." in train.notes
    with pytest.raises(InputError, match="holds the splits 'test', 'train'"):
        load_images("i")


def test_isic_2017_has_masks_and_no_column_for_nevus():
    images, masks = "i/ISIC-2017_Test_v2_Data", "i/ISIC-2017_Test_v2_Part1_GroundTruth"
    write(
        "i/ISIC-2017_Test_v2_Part3_GroundTruth.csv",
        "image_id,melanoma,seborrheic_keratosis\nA,0.0,0.0\nB,1.0,0.0\nC,0.0,1.0\n",
    )
    write(f"{images}/x_metadata.csv", "image_id,age_approximate,sex\nA,5,male\nB,unknown,unknown\n")
    touch(*(f"{images}/{stem}{end}" for stem in "ABC" for end in (".jpg", "_superpixels.png")))
    touch(f"{masks}/A_segmentation.png", f"{masks}/C_segmentation.png")
    data = load_images("i", split="test")
    assert labels(data) == ["nevus", "melanoma", "seborrheic_keratosis"]
    assert data.class_order == ("melanoma", "seborrheic_keratosis", "nevus")
    assert files(data, "mask:object")[:2] == [f"{masks}/A_segmentation.png", ""]
    assert values(data, "sex") == ["male", "unknown", ""]


def test_isic_2020_and_ham10000():
    write(
        "k/train.csv",
        "image_name,patient_id,lesion_id,sex,benign_malignant,target\n"
        "A,IP_1,L1,male,benign,0\nB,IP_1,L2,male,malignant,1\nC,IP_2,L3,female,benign,0\n",
    )
    write("k/test.csv", "image_name,patient_id,sex\nD,IP_3,male\n")
    touch(*(name for stem in "ABC" for name in (f"k/jpeg/train/{stem}.jpg", f"k/train/{stem}.dcm")))
    data = load_images("k")
    assert (labels(data), units(data)) == (["benign", "malignant", "benign"], [0, 0, 2])
    assert list(data.attribute_values) == ["sex"]

    write(
        "h/HAM10000_metadata.csv", "lesion_id,image_id,dx,localization\nL,A,nv,ear\nL,B,mel,back\n"
    )
    touch("h/HAM10000_images_part_1/A.jpg", "h/HAM10000_images_part_2/B.jpg")
    data = load_images("h")
    assert (labels(data), units(data), values(data, "site")) == (
        ["nv", "mel"],
        [0, 0],
        ["ear", "back"],
    )


@pytest.mark.parametrize("table", ["h/HAM10000_metadata", "h/HAM10000_metadata.csv"])
def test_ham10000_as_dataverse_and_kaggle_publish_it(table):
    write(table, "lesion_id,image_id,dx\nL,A,nv\nL,B,mel\n")
    write("h/hmnist_8_8_L.csv", "pixel0000,label\n7,4\n")
    images = ["h/HAM10000_images_part_1/A.jpg", "h/HAM10000_images_part_2/B.jpg"]
    touch(*images, *(image.replace("HAM", "ham") for image in images))
    for data in (load_images("h"), load_images(table)):
        assert (files(data), labels(data), units(data)) == (images, ["nv", "mel"], [0, 0])


@pytest.mark.parametrize(
    ("text", "more", "message"),
    [
        (ONE_HOT + "ISIC_4,1,0,0,0\n", [], r"line 5: no image named ISIC_4 .*\(1 of 4 are missing"),
        (ONE_HOT, ["i/small/ISIC_2.png"], "ISIC_2 could be any of"),
        (ONE_HOT.replace("0,1,0,0", "1,1,0,0"), [], "line 4: 'MEL', 'NV' are marked 1"),
        (ONE_HOT.replace("0,1,0,0", "0,0,0,0"), [], "line 4: no class is marked 1"),
        (ONE_HOT.replace("0,1,0,0", "0.3,0.7,0,0"), [], r"line 4: MEL is '0\.3'"),
        (ONE_HOT.replace("ISIC_3", "ISIC_1"), [], "lists ISIC_1 on lines 2 and 4"),
    ],
)
def test_bad_isic(text, more, message):
    write(TRUTH, text)
    touch(*LESIONS, *more)
    with pytest.raises(InputError, match=message):
        load_images("i")


def test_a_table_with_paths_added_is_a_plain_manifest():
    write("m.csv", "lesion_id,image_id,dx,dx_type,path\nL,A,nv,histo,a.jpg\nL,B,mel,follow,b.jpg\n")
    data = load_images("m.csv", columns={"label": "dx"})
    assert (files(data), data.notes) == (["a.jpg", "b.jpg"], ("Each lesion_id is a unit.",))
    assert values(data, "dx_type") == ["histo", "follow"]


def test_class_folders_outrank_a_table_left_beside_them():
    write(TRUTH, ONE_HOT)
    touch("i/test/benign/ISIC_1.jpg", "i/test/malignant/ISIC_2.jpg")
    assert labels(load_images("i", split="test")) == ["benign", "malignant"]


SKEWED, EVEN = "u/bg-0.95_co_occur_obj-0.95", "u/bg-0.5_co_occur_obj-0.5"
COUNTRY = "obj-country_bg-urban_co_occur_obj-country"
URBAN = "obj-urban_bg-country_co_occur_obj-urban"


@pytest.fixture
def cars():
    ends = (".jpg", "_mask.png", "_co_occur_obj_mask.png", "_bg_only.png")
    for split in (f"{SKEWED}/train", f"{EVEN}/val", f"{EVEN}/test"):
        touch(*(f"{split}/{COUNTRY}/000{end}" for end in ends), f"{split}/{URBAN}/000.jpg")


@pytest.mark.usefixtures("cars")
@pytest.mark.parametrize(
    ("source", "split"), [("u", "test"), (".", "test"), (EVEN, "test"), (f"{EVEN}/test", None)]
)
def test_urbancars(source, split):
    data = load_images(source, split=split)
    first = f"{EVEN}/test/{COUNTRY}/000"
    assert files(data) == [f"{first}.jpg", f"{EVEN}/test/{URBAN}/000.jpg"]
    assert (labels(data), data.class_order) == (["country", "urban"], ("urban", "country"))
    assert values(data, "background") == ["urban", "country"]
    assert values(data, "co_object") == ["country", "urban"]
    assert files(data, "mask:object") == [f"{first}_mask.png", ""]
    assert files(data, "mask:co_object") == [f"{first}_co_occur_obj_mask.png", ""]
    train = training_images(data)
    assert files(train)[0] == f"{SKEWED}/train/{COUNTRY}/000.jpg"
    assert not set(train.table["id"]) & set(data.table["id"])


@pytest.mark.usefixtures("cars")
def test_parts_of_urbancars():
    group = load_images(f"{EVEN}/val/{URBAN}")
    assert (labels(group), values(group, "background")) == (["urban"], ["country"])
    assert training_images(load_images(SKEWED)) is None
    assert training_images(load_images(f"{SKEWED}/train/{URBAN}")) is None
    with pytest.raises(InputError, match="holds the splits 'test', 'train', 'val'"):
        load_images("u")
    touch(f"u/bg-0.9_co_occur_obj-0.9/train/{URBAN}/000.jpg")
    with pytest.raises(InputError, match=r"the split 'train' in 'bg-0\.95.*Name one"):
        load_images("u", split="train")
    assert training_images(group) is None
