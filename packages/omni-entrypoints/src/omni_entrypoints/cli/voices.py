"""`omni voices`: the folder of saved voices, without a server or a model."""

import json
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, FileBinaryRead, Option

from omni_core import InvalidRequestError

if TYPE_CHECKING:
    from omni_entrypoints.voices.store import Store

app = typer.Typer(help="Manage saved voices.", no_args_is_help=True)

Folder = Annotated[
    str | None,
    Option(
        "--custom-voice-dir",
        metavar="DIR",
        help="Default: SPEAKER_SAMPLES_DIR, else your data folder's omni/voices.",
    ),
]


@app.command("list")
def list_voices(folder: Folder = None) -> None:
    """Print each voice's name, date, kind and description, between tabs."""
    store = _store(folder)
    records, faults = store.records()
    for record in records:
        saved = f"{datetime.fromtimestamp(record.created_at, UTC):%Y-%m-%d}"
        kind = "embedding" if record.embedding_dim else "clip and text" if record.ref_text else "clip"
        about = record.speaker_description or ""
        typer.echo("\t".join([record.name, saved, kind, about if about.isprintable() else json.dumps(about)]))
    if not records and not faults:
        typer.echo(f"No voice is saved in {store.folder}.", err=True)
    if faults:
        raise InvalidRequestError("\n".join(faults))


@app.command()
def add(
    name: str,
    consent: Annotated[str, Option(help="Your record of the speaker's consent, such as its id.")],
    clip: Annotated[FileBinaryRead | None, Argument(help="A recording of 1 to 30 s.")] = None,
    ref_text: Annotated[str, Option(help="The words spoken in the clip.")] = "",
    speaker_description: Annotated[str, Option(help="A note, shown in lists.")] = "",
    speaker_embedding: Annotated[
        FileBinaryRead | None, Option(help="A JSON list, in place of the clip.")
    ] = None,
    folder: Folder = None,
) -> None:
    """Save a voice, in place of any of that name. A model encodes it when it is first used."""
    from omni_entrypoints.voices.record import MAX_CLIP_BYTES, describe

    if not (file := clip or speaker_embedding) or (clip and speaker_embedding):
        raise InvalidRequestError("Give a clip or --speaker-embedding, and not both.")
    store, sample = _store(folder), file.read(MAX_CLIP_BYTES + 1)
    record, _ = describe(sample, "audio" if clip else "direct", name, consent, ref_text, speaker_description)
    store.save(record, sample)
    typer.echo(f"Saved {record.name!r} in {store.folder}.")


@app.command()
def delete(name: str, folder: Folder = None) -> None:
    """Remove a voice, and all that was made from it."""
    store = _store(folder)
    if not store.delete(name):
        raise InvalidRequestError(
            f"No voice {name!r:.80} is saved in {store.folder}. See `omni voices list`."
        )
    typer.echo(f"Deleted {name!r}.")


def _store(folder: str | None) -> "Store":
    from omni_entrypoints.voices.store import Store

    return Store(folder)
