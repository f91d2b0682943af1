"""`forge models`."""

from pathlib import Path

import click

from forge.commands.frame import aligned, export_dotenv


@click.group()
@click.pass_context
def models(ctx: click.Context) -> None:
    """List, find, download and remove local models."""
    export_dotenv(ctx, None, None)


def _table(*rows: tuple[str, ...]) -> None:
    # A file's or a repository's name must not steer the terminal.
    cells = [["".join(c if c.isprintable() else "?" for c in cell) for cell in row] for row in rows]
    click.echo("\n".join(aligned(cells)))


@models.command("list")
def list_() -> None:
    """Show the GGUF files in the models folder, and the GPU."""
    from forge.runtime.launch import find_gpus, suggest_layers
    from forge.runtime.library import ModelFolder, find_model
    from forge.runtime.pull import size

    library, gpus = ModelFolder(), find_gpus()

    def layers(source: str) -> str:
        count = suggest_layers(gpus, find_model(source))
        return "" if count is None else str(count)

    if library.models:
        click.echo(f"In {library.folder}:")
        rows = [
            (m.name, m.kind or "broken", size(m.size_bytes), m.id, layers(library.source(m)))
            for m in library.models
        ]
        _table(("NAME", "KIND", "SIZE", "FILE", "SUGGESTED GPU LAYERS" if gpus else ""), *rows)
    else:
        click.echo(f"There are no models in {library.folder}. Get one with: forge models pull hf:owner/repo")
    if library.unfinished:
        click.echo("\nResume these with 'forge models pull', or delete them with 'forge models rm':")
        begun = [
            (each.reference, size(each.done_bytes), size(each.total_bytes) if each.total_bytes else "")
            for each in library.unfinished.values()
        ]
        _table(("UNFINISHED", "HERE", "OF"), *begun)
    for gpu in gpus:
        click.echo(f"GPU: {gpu.name}, {size(gpu.total_bytes)}, {size(gpu.free_bytes)} free")


@models.command()
@click.argument("words", nargs=-1, required=True)
@click.option("--files", is_flag=True, help="Show each repository's GGUF files too.")
def search(words: tuple[str, ...], files: bool) -> None:
    """Find GGUF repositories on Hugging Face, most downloaded first."""
    from forge.core.loop import run_loop
    from forge.runtime.pull import search_hub, size

    rows = []
    for each in run_loop(search_hub(" ".join(words))):
        sizes = {file: size(count) for file, count in each.sizes.items()}
        facts = each.kind or "", sizes.get(each.default_file or "", ""), f"{each.downloads:,}"
        rows.append((each.reference, *facts, "gated" if each.gated else ""))
        rows += [
            (f"  {each.reference}/{file}", "", sizes.get(file, ""), "", "") for file in each.files if files
        ]
    if rows:
        _table(("MODEL", "KIND", "SIZE", "DOWNLOADS", ""), *rows)
    else:
        click.echo("No GGUF repository matches.")


@models.command()
@click.argument("model")
def pull(model: str) -> None:
    """Download hf:owner/repo[/file.gguf]. Ctrl-C cancels, and the same command resumes."""
    from forge.core.loop import run_loop
    from forge.runtime.pull import check_download, ensure_model

    model = f"hf:{model.removeprefix('hf:')}"
    check_download(model)
    click.echo(run_loop(ensure_model(model)).path)


@models.command()
@click.argument("model")
def rm(model: str) -> None:
    """Delete a model, given its FILE, NAME or hf: reference, or an unfinished download."""
    from forge.runtime.library import ModelFolder
    from forge.runtime.pull import size

    library = ModelFolder()
    if left := library.unfinished.get(model):
        library.discard(left)
        click.echo(f"Removed the unfinished download of {model} ({size(left.done_bytes)})")
        return
    found = library.find(model)
    library.remove(found)
    click.echo(f"Removed {found.id} ({size(found.size_bytes)})")


@models.command()
@click.argument("path", type=click.Path(exists=True, file_okay=False, path_type=Path), required=False)
def folder(path: Path | None) -> None:
    """Show the models folder, or save PATH as that folder."""
    from forge.runtime.library import models_folder
    from forge.runtime.saved import Preferences, preferences_path, save

    if path:
        save(preferences_path(), Preferences(models_folder=str(path.resolve())))
        if models_folder() != path.resolve():
            click.echo("Saved, but FORGE_MODELS is set and comes first.", err=True)
    click.echo(models_folder())
