"""Classifies images, or the rows of .npy files, with the exported model in this folder.

    python example.py FILE [FILE ...]

It needs NumPy, Pillow, and either onnxruntime or jax with flatbuffers.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

FOLDER = Path(__file__).parent


def square_of(path: str, model: dict[str, Any]) -> np.ndarray:
    """Follows the model's `preprocessing` for an ordinary image: one of 8 bits, and opaque."""
    with Image.open(path) as file:
        is_opaque = np.asarray(file.convert("RGBA"))[..., 3].min() == 255
        if file.mode.startswith(("I", "F")) or not is_opaque:
            sys.exit(f"{path} is deep or transparent. Prepare it as model.json says.")
        image = ImageOps.exif_transpose(file).convert("RGB")
    black, white = model["pixel_ranges"].get("8-bit", (0, 255))
    image = image.point(lambda level: round((level - black) * 255 / (white - black)))

    side = model["shorter_side"]
    width, height = side, side
    if not model["stretch"]:
        shorter = min(image.size)
        left, top = (max(length - 16 * shorter, 0) // 2 for length in image.size)
        image = image.crop((left, top, image.width - left, image.height - top))
        width, height = (length * side // shorter for length in image.size)
    image = image.resize((width, height), Image.Resampling[model["interpolation"].upper()])

    size = model["image_size"]
    left, top = (round((length - size) / 2) for length in image.size)
    return np.asarray(image.crop((left, top, left + size, top + size)))


def scores_of(inputs: np.ndarray) -> np.ndarray:
    if (FOLDER / "model.onnx").exists():
        import onnxruntime

        session = onnxruntime.InferenceSession(FOLDER / "model.onnx")
        return session.run(None, {"inputs": inputs})[0]
    import jax.export

    content = bytearray((FOLDER / "model.jaxexport").read_bytes())
    return np.asarray(jax.export.deserialize(content).call(inputs))


def answer(row: np.ndarray, scores: np.ndarray, model: dict[str, Any]) -> dict[str, Any]:
    best = scores.argmax()
    found = {"class": model["class_names"][best]}
    if model["temperature"] is not None:
        odds = np.exp((scores.astype(float) - scores[best]) / model["temperature"])
        found["probability"] = round(1 / odds.sum(), 4)
    if model["thresholds"] is not None:
        shortest, longest = model["lengths"] or (0, np.inf)
        has_usual_length = shortest <= np.linalg.norm(row.astype(float)) <= longest
        found["unknown"] = not (has_usual_length and (scores >= model["thresholds"]).any())
    return found


def main() -> None:
    model = json.loads((FOLDER / "model.json").read_text("utf-8"))
    for path in sys.argv[1:]:
        if model["image_size"]:
            inputs = square_of(path, model)[None]
        else:
            inputs = np.atleast_2d(np.load(path)).astype(np.float32)
        for row, scores in zip(inputs, scores_of(inputs), strict=True):
            print(json.dumps({"path": path} | answer(row, scores, model)))


if __name__ == "__main__":
    main()
