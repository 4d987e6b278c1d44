"""Generated photos: cluttered scenes whose class is only the colour of one small disc."""

import numpy as np
from PIL import Image, ImageDraw

COLOURS = {"red": (210, 30, 30), "green": (30, 170, 50), "blue": (40, 60, 220)}


def create_scene(seed, name=None, size=96):
    generator = np.random.default_rng([seed, len(name or "")])
    cells = generator.integers(0, 256, (5, 5, 3), "uint8")
    image = Image.fromarray(cells).resize((size, size), Image.Resampling.BICUBIC)
    if name:
        x, y = generator.integers(10, size - 30, 2).tolist()
        ImageDraw.Draw(image).ellipse((x, y, x + 16, y + 16), COLOURS[name])
    return image


def simulate_exposure(scene, generator, max_shift=0):
    """Return `scene` with sensor noise, translated by up to `max_shift` pixels."""
    x, y = generator.integers(0, max_shift + 1, 2).tolist()
    values = np.asarray(
        scene.crop((x, y, x + scene.width - max_shift, y + scene.height - max_shift))
    )
    values = values + generator.normal(0, 2, values.shape)
    return Image.fromarray(values.clip(0, 255).astype("uint8"))


def save_image(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def write_bursts(directory, scene_count, shot_count, first_seed=0):
    """Write `shot_count` photos of each scene as CLASS/SHOT_SCENE.jpg."""
    generator = np.random.default_rng([first_seed, shot_count])
    for name in COLOURS:
        for seed in range(first_seed, first_seed + scene_count):
            for shot in range(shot_count):
                photo = simulate_exposure(create_scene(seed, name), generator, max_shift=5)
                save_image(photo, directory / name / f"{shot}_{seed}.jpg")
    return directory


def write_fixed_camera(directory, count, spot_size, seed=0):
    """Write exposures of one bench. Green ones are clean, and the others have a spot."""
    generator, bench = np.random.default_rng(seed), create_scene(7, size=240)
    for name, colour in COLOURS.items():
        for index in range(count):
            photo = simulate_exposure(bench, generator)
            x, y = generator.integers(10, 150, 2).tolist()
            if name != "green":
                ImageDraw.Draw(photo).ellipse((x, y, x + spot_size, y + spot_size), colour)
            save_image(photo, directory / name / f"{index}.jpg")
    return directory


def write_videos(directory, frame_count):
    """Write one video per class, which pans by a pixel per frame."""
    for name in COLOURS:
        scene = create_scene(0, name, size=240)
        for index in range(frame_count):
            frame = scene.crop((index, 0, index + 160, 120))
            save_image(frame, directory / name / f"{index:03}.jpg")
    return directory
