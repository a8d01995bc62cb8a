"""Synthetic scenes, each with two to four instances of one subject by day, at sunset or at night."""

import math
import random
from collections.abc import Callable

from PIL import Image, ImageDraw, ImageOps

WIDTH, HEIGHT, HORIZON_Y = 512, 384, 230
SKY_COLOURS = {  # Time of day -> (colour at the top, colour at the horizon).
    "day": ("#3d8bdb", "#cfe9fb"),
    "sunset": ("#5b2a86", "#ffb347"),
    "night": ("#070b2b", "#33407a"),
}
SUBJECT_COLOURS = ("#e63946", "#ffd166", "#f78fb3", "#ffffff", "#ff8c42", "#b388eb")


class _Canvas:
    """Draws in local coordinates: the origin is the pixel (x, y), one unit is `size` pixels, and y points up."""

    def __init__(self, image: Image.Image, x: float, y: float, size: float) -> None:
        self._draw, self._x, self._y, self._size = ImageDraw.Draw(image), x, y, size

    def draw_polygon(self, colour: str, *points: tuple[float, float]) -> None:
        self._draw.polygon([(self._x + x * self._size, self._y - y * self._size) for x, y in points], colour)

    def draw_rectangle(self, colour: str, left: float, bottom: float, right: float, top: float) -> None:
        self.draw_polygon(colour, (left, bottom), (right, bottom), (right, top), (left, top))

    def draw_circle(self, colour: str, x: float, y: float, radius: float) -> None:
        self._draw.circle((self._x + x * self._size, self._y - y * self._size), radius * self._size, colour)


def _draw_boat(canvas: _Canvas, colour: str) -> None:
    canvas.draw_polygon("#5a3218", (-0.4, 0), (0.4, 0), (0.6, 0.2), (-0.6, 0.2))
    canvas.draw_polygon("white", (0.03, 0.26), (0.55, 0.26), (0.03, 1.1))
    canvas.draw_polygon(colour, (-0.03, 0.26), (-0.4, 0.26), (-0.03, 0.9))


def _draw_flower(canvas: _Canvas, colour: str) -> None:
    canvas.draw_rectangle("#14501e", -0.02, 0, 0.02, 0.7)
    for petal in range(7):
        canvas.draw_circle(
            colour, 0.26 * math.sin(petal * math.tau / 7), 0.75 + 0.26 * math.cos(petal * math.tau / 7), 0.1
        )
    canvas.draw_circle("#4a2c0a", 0, 0.75, 0.13)


def _draw_tower(canvas: _Canvas, colour: str) -> None:
    canvas.draw_rectangle("#2b2d42", -0.3, 0, 0.3, 1.5)
    for floor in range(6):
        for left in (-0.22, -0.05, 0.12):
            canvas.draw_rectangle(colour, left, 0.12 + 0.22 * floor, left + 0.1, 0.25 + 0.22 * floor)


def _draw_pine(canvas: _Canvas, colour: str) -> None:
    canvas.draw_rectangle("#4a2c0a", -0.05, 0, 0.05, 0.3)
    for tier in range(4):
        half_width, base_y = 0.45 - 0.09 * tier, 0.2 + 0.25 * tier
        canvas.draw_polygon("#0b3d20", (-half_width, base_y), (half_width, base_y), (0, base_y + 0.45))


def _draw_balloon(canvas: _Canvas, colour: str) -> None:
    canvas.draw_polygon("#333333", (-0.3, 1.3), (0.3, 1.3), (0, 0.9))
    canvas.draw_rectangle("#7a4a1e", -0.08, 0.8, 0.08, 0.93)
    for ring, radius in enumerate((0.4, 0.28, 0.15)):
        canvas.draw_circle("#1d3557" if ring % 2 else colour, 0, 1.5, radius)


def _draw_car(canvas: _Canvas, colour: str) -> None:
    canvas.draw_polygon(
        colour, (-0.6, 0.1), (0.6, 0.1), (0.6, 0.3), (0.35, 0.34), (0.2, 0.55), (-0.35, 0.55), (-0.6, 0.3)
    )
    canvas.draw_rectangle("#223344", -0.3, 0.35, 0.15, 0.5)
    for x in (-0.33, 0.33):
        canvas.draw_circle("black", x, 0.1, 0.14)
        canvas.draw_circle("#dddddd", x, 0.1, 0.06)


# Subject -> (drawing function, location tag, ground colour).
SUBJECTS: dict[str, tuple[Callable[[_Canvas, str], None], str, str]] = {
    "boat": (_draw_boat, "sea", "#1b6ca8"),
    "flower": (_draw_flower, "garden", "#4f9d4a"),
    "tower": (_draw_tower, "city", "#8d99ae"),
    "pine": (_draw_pine, "snow", "#e8f1f7"),
    "balloon": (_draw_balloon, "desert", "#dcb36b"),
    "car": (_draw_car, "road", "#6b6b70"),
}


def draw_scene(subject: str, time_of_day: str, rng: random.Random) -> Image.Image:
    draw_subject, _, ground_colour = SUBJECTS[subject]
    image = Image.new("RGB", (WIDTH, HEIGHT), ground_colour)
    image.paste(ImageOps.colorize(Image.linear_gradient("L").resize((WIDTH, HORIZON_Y)), *SKY_COLOURS[time_of_day]))
    sky_canvas = _Canvas(image, 0, HORIZON_Y, 1)
    sky_canvas.draw_circle(
        "#fff3c4", rng.uniform(40, WIDTH - 40), 34 if time_of_day == "sunset" else rng.uniform(130, 195), 26
    )
    for _ in range(25 * (time_of_day == "night")):
        sky_canvas.draw_circle("white", rng.uniform(0, WIDTH), rng.uniform(40, HORIZON_Y), 1.5)
    subject_count = rng.randint(2, 4)
    for column_index in rng.sample(range(subject_count), subject_count):
        x = (column_index + rng.uniform(0.35, 0.65)) * WIDTH / subject_count
        y = rng.uniform(HORIZON_Y + 40, HEIGHT - 15)
        draw_subject(_Canvas(image, x, y, rng.uniform(95, 140)), rng.choice(SUBJECT_COLOURS))
    return image.resize((WIDTH // 2, HEIGHT // 2), Image.Resampling.LANCZOS)
