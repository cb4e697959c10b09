"""The `litert` section."""

from dataclasses import field
from typing import Annotated, Literal

from stages.lib.declare.settings import DataPath, KeyProblem, Limits
from stages.lib.declare.target import PrecisionSettings

Npu = Literal[
    "ethos-u55-32", "ethos-u55-64", "ethos-u55-128", "ethos-u55-256", "ethos-u65-256", "ethos-u65-512",
    "ethos-u85-128", "ethos-u85-256", "ethos-u85-512", "ethos-u85-1024", "ethos-u85-2048",
]  # fmt: skip
VELA_KEYS = ("system_config", "memory_mode", "vela_config", "optimise", "memory_limit")
# For each family, a system and a memory mode from the Arm/vela.ini that Vela ships.
_SYSTEMS = {
    "U55": ("Ethos_U55_High_End_Embedded", "Shared_Sram"),
    "U65": ("Ethos_U65_High_End", "Dedicated_Sram_384KB"),
    "U85": ("Ethos_U85_SYS_DRAM_Mid", "Dedicated_Sram_384KB"),
}


class LitertSettings(PrecisionSettings):
    integer_only: bool = False
    """No float operator, and int8 inputs and outputs. If that cannot be had, the error names the nodes and a cut."""
    runs_on: list[Literal["gpu", "micro"]] = field(default_factory=list)
    """Also run the saved file on LiteRT's GPU accelerator, or in TFLite Micro, and stop if it gives other answers.
    `micro` implies `integer_only`."""
    npu: Npu | None = None
    """Also compile for this Arm Ethos-U with Vela. It implies `integer_only`."""
    system_config: str | None = None
    """A `System_Config` of Vela's configuration: the clock and the memories. The default suits the `npu`."""
    memory_mode: str | None = None
    """A `Memory_Mode` of Vela's configuration. The default is `Shared_Sram` on a U55, else `Dedicated_Sram_384KB`."""
    vela_config: DataPath | None = None
    """Your board's .ini file for Vela, in place of Arm's. It needs `system_config` and `memory_mode`."""
    optimise: Literal["performance", "size"] = "performance"
    """What Vela favours: the fewest cycles, or the least SRAM."""
    memory_limit: Annotated[int, Limits(gt=0, le=2**32)] | None = None
    """The bytes of SRAM that the network may use. Vela plans for it, and a plan that needs more is an error."""

    def validate(self) -> None:
        cause = "npu" if self.npu else "runs_on: [micro]" if self.is_for_micro else "integer_only"
        if self.is_integer_only and self.nms:
            raise KeyProblem("nms", f"`{cause}` allows no float operator, and NMS is one. Remove one of the two.")
        if self.is_integer_only and self.precision != "int8":
            raise KeyProblem("precision", f"`{cause}` needs `precision: int8`.")
        if self.is_integer_only and self.keep_float:
            raise KeyProblem("keep_float", f"`{cause}` allows no float operator. Use `cut` to leave nodes out.")
        if not self.npu and (keys := self.changed(*VELA_KEYS)):
            raise KeyProblem(keys[0], "this is a setting of Vela, so it needs `npu`, such as `npu: ethos-u55-128`.")
        if self.vela_config and not (self.system_config and self.memory_mode):
            raise KeyProblem("vela_config", "set `system_config` and `memory_mode` to the names of its sections.")
        if self.system_config and not self.vela_config and not self.system_config.startswith(f"Ethos_{self._family}_"):
            example = _SYSTEMS[self._family][0]
            raise KeyProblem("system_config", f"this is not a system with an {self.npu}. One that is: {example}.")

    @property
    def is_integer_only(self) -> bool:
        return self.integer_only or self.is_for_micro

    @property
    def is_for_micro(self) -> bool:
        return self.npu is not None or "micro" in self.runs_on

    @property
    def advice(self) -> str:
        if self.is_integer_only:
            cut = "an earlier `cut`" if self.cut and self.cut.outputs else "a `cut`"
            return f"Leave its last layers out with {cut}, and check that `images` are like the holdout."
        return super().advice

    @property
    def vela_system(self) -> tuple[str, str]:
        """The system and the memory mode, with their defaults."""
        system, mode = _SYSTEMS[self._family]
        return self.system_config or system, self.memory_mode or mode

    @property
    def _family(self) -> str:
        return str(self.npu).split("-")[1].upper()
