"""The nine benchmarks that CoOp lists in `split_zhou_<name>.json` files."""

from pathlib import Path

from manipt.data.benchmark import Benchmark, register
from manipt.data.sources import Source, create_archive_source, create_promptkd_source, get_drive_url
from manipt.data.split_file import SplitFile

VGG = "https://www.robots.ox.ac.uk/~vgg/data"
TORCHGEO = "https://huggingface.co/datasets/torchgeo/eurosat/resolve"
SPLITS = (
    "https://raw.githubusercontent.com/linzhiqiu/cross_modal_adaptation/"
    "ac9077ee4e422f768c9b9109551468605e33ec9a/splits"
)
CARS_CHECKSUM = "sha256:50812812f33534ef2906b992762f96e8a5bb57b0eedc53800e91b7ed599abf8e"


def _build_split_sources(split: SplitFile, drive_id: str) -> tuple[Source, Source]:
    """Return a pinned mirror, then CoOp's original, since Google Drive has download quotas."""
    file = Path(split.file).name
    blob = f"git:{split.blob}"
    content_checksum = f"json:{split.official}" if split.official else blob
    return (
        Source(split.file, file, f"{SPLITS}/{file}", blob),
        Source(split.file, file, get_drive_url(drive_id), content_checksum),
    )


CALTECH = SplitFile(
    "caltech-101/split_zhou_Caltech101.json",
    "caltech-101/101_ObjectCategories",
    "97472454c0e0544b",
    blob="8be694a80de04a39fb159c462bea9696aa47ccf1",
)
DTD = SplitFile(
    "dtd/split_zhou_DescribableTextures.json",
    "dtd/images",
    "03fda0d87e98f11d",
    blob="8dd197a94b598fa44ee3c9e35c486dd017ab00a7",
)
EUROSAT = SplitFile(
    "eurosat/split_zhou_EuroSAT.json",
    "eurosat/2750",
    "b50c2a83591eb12b",
    blob="6bdc847a5d5c49dcc78e8cb8707b87198cbfa5a4",
)
FOOD = SplitFile(
    "food-101/split_zhou_Food101.json",
    "food-101/images",
    "4c16402803e80bec",
    blob="39557040ee6501bd32aa8b5dfd75f7941a32f0a7",
)
FLOWERS = SplitFile(
    "oxford_flowers/split_zhou_OxfordFlowers.json",
    "oxford_flowers/jpg",
    "631fcbea24e3be9b",
    blob="8d10037b0690b6c65e307a354b039efb0f42404c",
)
PETS = SplitFile(
    "oxford_pets/split_zhou_OxfordPets.json",
    "oxford_pets/images",
    "7656fedb2c8e9dd6",
    blob="fa821d9f9e7d32fdf3640bf74fa7491ed04f37da",
)
CARS = SplitFile(
    "stanford_cars/split_zhou_StanfordCars.json",
    "stanford_cars",
    "340aa060bb5298aa",
    blob="dcdb8264712e9940e74cfb0f06ddb8f9cc239b81",
    subdirectories=("cars_train", "cars_test"),
)
SUN = SplitFile(
    "sun397/split_zhou_SUN397.json",
    "sun397/SUN397",
    blob="8d5725db8f70bcf02245665304f863e68f96a24c",
)
UCF = SplitFile(
    "ucf101/split_zhou_UCF101.json",
    "ucf101/UCF-101-midframes",
    "0b77dbda75eee312",
    blob="ea87e3de7b4f6f00fdd77618e34a23508b4c5590",
)

register(
    Benchmark(
        "Caltech101",
        "caltech101",
        CALTECH,
        descriptions="caltech_prompt.json",
        counts=(100, 4128, 2465),
        sources=(
            create_archive_source(
                CALTECH.images,
                "https://data.caltech.edu/records/mzrjq-6wc02/files/caltech-101.zip",
                "md5:3138e1922a9193bfa496528edbbc45d0",
            ),
            create_promptkd_source(CALTECH.images, "caltech-101.zip"),
            *_build_split_sources(CALTECH, "1hyarUivQE36mY6jSomru6Fjd-JzwcCzN"),
        ),
    ),
    Benchmark(
        "DescribableTextures",
        "dtd",
        DTD,
        template="{} texture.",
        descriptions="dtd_prompt.json",
        counts=(47, 2820, 1692),
        sources=(
            create_archive_source(
                DTD.images,
                f"{VGG}/dtd/download/dtd-r1.0.1.tar.gz",
                "md5:fff73e5086ae6bdbea199a49dfb8a4c1",
            ),
            create_promptkd_source(DTD.images, "dtd.zip"),
            *_build_split_sources(DTD, "1u3_QfB467jqHgNXC00UIzbLZRQCg2S7x"),
        ),
    ),
    Benchmark(
        "EuroSAT",
        "eurosat",
        EUROSAT,
        template="a centered satellite photo of {}.",
        descriptions="eurosat_prompt.json",
        counts=(10, 13500, 8100),
        sources=(
            create_archive_source(
                EUROSAT.images,
                f"{TORCHGEO}/c877bcd43f099cd0196738f714544e355477f3fd/EuroSAT.zip",
                "md5:c8fa014336c82ac7804f0398fcb19387",
            ),
            create_promptkd_source(EUROSAT.images, "eurosat.zip"),
            *_build_split_sources(EUROSAT, "1Ip7yaCWFi0eaOFUGga0lUdVi_DDQth1o"),
        ),
    ),
    Benchmark(
        "Food101",
        "food101",
        FOOD,
        template="a photo of {}, a type of food.",
        descriptions="food101_prompt.json",
        counts=(101, 50500, 30300),
        sources=(
            create_archive_source(
                FOOD.images,
                "http://data.vision.ee.ethz.ch/cvl/food-101.tar.gz",
                "md5:85eeb15f3717b99a5da872d97d918f87",
            ),
            create_promptkd_source(FOOD.images, "food101.zip"),
            *_build_split_sources(FOOD, "1QK0tGi096I0Ba6kggatX1ee6dJFIcEJl"),
        ),
    ),
    Benchmark(
        "OxfordFlowers",
        "oxford_flowers",
        FLOWERS,
        template="a photo of a {}, a type of flower.",
        descriptions="oxford_flowers_prompt.json",
        counts=(102, 4093, 2463),
        sources=(
            create_archive_source(
                FLOWERS.images,
                f"{VGG}/flowers/102/102flowers.tgz",
                "md5:52808999861908f626f3c1f4e79d11fa",
            ),
            create_promptkd_source(FLOWERS.images, "oxford_flowers.zip"),
            *_build_split_sources(FLOWERS, "1Pp0sRXzZFZq15zVOzKjKBu4A9i01nozT"),
        ),
    ),
    Benchmark(
        "OxfordPets",
        "oxford_pets",
        PETS,
        template="a photo of a {}, a type of pet.",
        descriptions="oxford_pets_prompt.json",
        counts=(37, 2944, 3669),
        sources=(
            create_archive_source(
                PETS.images,
                f"{VGG}/pets/data/images.tar.gz",
                "md5:5c4f3ee8e5d25df40f4fd59a7f44e54c",
            ),
            create_promptkd_source(PETS.images, "oxford_pets.zip"),
            *_build_split_sources(PETS, "1501r8Ber4nNKvmlFVQZ8SeUHTcdTTEqs"),
        ),
    ),
    Benchmark(
        "StanfordCars",
        "stanford_cars",
        CARS,
        descriptions="stanford_cars_prompt.json",
        counts=(196, 6509, 8041),
        sources=(
            *(
                create_promptkd_source(
                    f"stanford_cars/{directory}", "stanford_cars.zip", CARS_CHECKSUM
                )
                for directory in CARS.subdirectories
            ),
            # The original links are dead, but users may still have these archives.
            *(
                Source(f"stanford_cars/{directory}", f"{directory}.tgz", member=directory)
                for directory in CARS.subdirectories
            ),
            *_build_split_sources(CARS, "1ObCFbaAgVu0I-k_Au-gIUcefirdAuizT"),
        ),
    ),
    Benchmark(
        "SUN397",
        "sun397",
        SUN,
        descriptions="sun397_prompt.json",
        counts=(397, 15880, 19850),
        sources=(
            create_promptkd_source(
                SUN.images,
                "sun397.zip",
                "sha256:ce6dee6685c9f1d592c8297e193dde885aa9c50d008fd998a38ccc57a3dda722",
            ),
            # The original link is dead, but users may still have this archive.
            Source(
                SUN.images,
                "SUN397.tar.gz",
                checksum="md5:8ca2778205c41d23104230ba66911c7a",
                member="SUN397",
            ),
            *_build_split_sources(SUN, "1y2RD81BYuiyvebdN-JymPfyWYcd8_MUq"),
        ),
    ),
    Benchmark(
        "UCF101",
        "ucf101",
        UCF,
        template="a photo of a person doing {}.",
        descriptions="ucf101_prompt.json",
        counts=(101, 7639, 3783),
        sources=(
            create_promptkd_source(
                UCF.images,
                "ucf101.zip",
                "sha256:2fe1bd40e64408d02ff173badf744da557033ae6c75dd4ea51519366551f3ae6",
            ),
            Source(
                UCF.images,
                "UCF-101-midframes.zip",
                get_drive_url("10Jqome3vtUA2keJkNanAiFpgbyC9Hc2O"),
                member="UCF-101-midframes",
            ),
            *_build_split_sources(UCF, "1I0S0q91hJfsV9Gf4xDIjgDq4AqBNJb1y"),
        ),
    ),
)
