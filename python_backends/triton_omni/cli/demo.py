"""`python -m triton_omni.cli.demo SHEET.png`: try each skill, and write a contact sheet."""

from pathlib import Path

import click
from PIL import Image

from triton_omni.api.result import Result
from triton_omni.cli import run
from triton_omni.cli.connection import connect
from triton_omni.client import Client
from triton_omni.settings import parse_settings
from triton_omni.tools.demo.sheet import Panel, contact_sheet


def _picture(result: Result) -> Image.Image:
    assert result.image is not None
    return result.image


def _panels(client: Client) -> list[Panel]:
    draw, edit, ask = "a red circle", "make it green", "what color is the circle?"
    riddle, both = "a triangle the color of the sky", "draw any square and name its color"
    drawn = _picture(client.generate(draw, seed=1))
    edited = _picture(client.generate(edit, drawn, seed=2))
    answer = client.generate(ask, edited, modality="text")
    thought = client.generate(riddle, think=True, seed=3)
    interleaved = client.generate(both, modality="interleaved", seed=4)
    return [
        Panel("Draw", draw, drawn),
        Panel("Edit", edit, edited, source=drawn),
        Panel("Ask", ask, edited, answer.text),
        Panel("Think, then draw", riddle, _picture(thought), thought.text),
        Panel("Draw, then answer", both, _picture(interleaved), interleaved.texts[-1]),
    ]


@click.command()
@click.argument("sheet", type=Path)
def demo(sheet: Path) -> None:
    with connect(parse_settings({"device": "cpu"})) as client:  # so it works whatever state a GPU is in
        panels = _panels(client)
    sheet.parent.mkdir(parents=True, exist_ok=True)
    contact_sheet([panels]).save(sheet)
    click.echo(sheet.resolve())


if __name__ == "__main__":
    run(demo)
