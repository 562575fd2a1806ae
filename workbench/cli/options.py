"""The arguments that several commands share."""

from typing import Annotated

from typer import Argument, Option

Space = Annotated[
    str | None, Argument(metavar="[SWEEP.json]", help="A sweep file or a preset's name.", show_default=False)
]
Families = Annotated[
    list[str] | None, Option("--family", help="A family's name or a kernel file. Can repeat.")
]
Arch = Annotated[str | None, Option(help="An architecture such as sm_90 or gfx942. Default: this machine's.")]
Dtype = Annotated[str | None, Option(help="A datatype such as bf16. Replaces the problems' own.")]
Layout = Annotated[str | None, Option(help="rcr, rrr, crr or ccr. Replaces the problems' own.")]
DOperands = Annotated[
    list[str] | None, Option("--add", help="A D operand: bias, row_bias or residual. Can repeat.")
]
FastAccumulation = Annotated[
    bool, Option("--fast-accumulation", help="Let fp8 sums stay in the tensor cores.")
]
MaxInstances = Annotated[int | None, Option(min=1, help="Sample at most this many kernels of each family.")]
Seed = Annotated[int, Option(min=0, help="For sampling, the order of measuring, and operands' addresses.")]
