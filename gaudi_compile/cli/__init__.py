"""The ``gaudi-compile`` command. docs/cli.md is its manual."""

import typer

from gaudi_compile.cli import doctor, dump, explain, generate, quantize, serve, verify, warmup
from gaudi_compile.cli.flags import command
from gaudi_compile.cli.optimum_flags import OptimumCommand

app = typer.Typer(
    help="See what the Gaudi backend for torch.compile does with a model, and check it.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command()(command(explain.explain))
app.command()(command(dump.dump))
app.command()(command(verify.verify))
app.command(cls=OptimumCommand)(command(generate.generate))
app.command()(command(quantize.quantize))
app.command()(command(warmup.warmup))
app.command()(command(serve.serve))
app.command()(command(doctor.doctor))


def main() -> None:
    app(prog_name="gaudi-compile")
