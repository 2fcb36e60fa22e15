"""Settings that say where and with what the work is done. Only the device type and the dtype enter cache keys."""

import re
import shlex
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from filterloop.config.section import (
    HOOK,
    PATH,
    Section,
)
from filterloop.config.task import as_list
from filterloop.devices import DeviceChoice
from filterloop.privacy import holds_a_password, is_secret

Count = Literal["auto"] | PositiveInt
StageKind = Literal["intake", "train", "infer"]


def _as_text(value: object) -> object:
    if isinstance(value, bool | float):
        raise ValueError("put this value in quotes, since YAML reads such as OFF and 12.10 as other things")
    return str(value) if isinstance(value, int) else value


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("a NUL character cannot be passed to a program")
    return text


Text = Annotated[str, AfterValidator(_without_nul)]


def without_secrets(command: str) -> str:
    assigned = re.findall(r"(\w+)=[\"']?([^\s$`\"']+)", command)
    if holds_a_password(command) or any(is_secret(*assignment) for assignment in assigned):
        raise ValueError("a config is stored, and this holds a secret. Export it, and name it under `env` as null")
    return command


def _splits_into_words(command: str) -> str:
    if not shlex.split(command):
        raise ValueError("should be a command, such as `ssh -p 2222`")
    return command


def _checked_variables(variables: dict[str, str | None]) -> dict[str, str | None]:
    for name, value in variables.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise ValueError(f"{name!r} cannot be the name of a variable")
        if value is not None and (is_secret(name, value) or holds_a_password(value)):
            raise ValueError(f"a config is stored, and {name} looks like a secret. Export it, and write `{name}: null`")
    return variables


def _checked_options(options: dict[str, str | int | bool]) -> dict[str, str | int | bool]:
    for name, value in options.items():
        if not re.fullmatch(r"[a-z][a-z\-_]+", name):
            raise ValueError(f"{name!r} is not the long name of an sbatch option, such as cpus-per-task")
        if re.search(r"[\r\n]", str(value)):
            raise ValueError(f"the value of {name} has a line break")
    return {name.replace("_", "-"): value for name, value in options.items()}


class StageCompute(Section):
    env: Annotated[dict[str, Annotated[Text | None, BeforeValidator(_as_text)]], AfterValidator(_checked_variables)] = (
        Field({})
    )
    """Environment variables. `null` passes your own value on to other machines without storing it."""
    setup: Annotated[list[Annotated[Text, AfterValidator(without_secrets)]], BeforeValidator(as_list)] = Field([])
    """Bash commands that run before each worker, such as `module load cuda`."""
    sbatch: Annotated[dict[str, str | int | bool], AfterValidator(_checked_options)] = Field({})
    """Options of `sbatch`, by their long names."""
    collective_timeout_minutes: PositiveFloat | None = None
    """How long a process waits for the others. Unset: until `recovery.stall_minutes` ends the job."""

    @property
    def surroundings(self) -> str:
        """A text that is equal for stages whose workers start with the same variables and setup."""
        return self.model_dump_json(include={"env", "setup"})


class ComputeConfig(StageCompute):
    launcher: Annotated[str, HOOK] = "local"
    """Where workers run: `local`, `hostfile`, `ray`, `slurm`, or your own class."""
    hostfile: Annotated[str | None, PATH] = None
    """For `hostfile`: a file of lines such as `node1 slots=8`."""
    ssh: Annotated[Text, AfterValidator(_splits_into_words)] = "ssh"
    """For `hostfile`: the ssh command and its options."""
    ray_address: str = "auto"
    """For `ray`: the cluster's `host:port`. `auto` is the cluster that this machine is a node of."""
    slurm_allocation: Literal["auto", "inside", "submit"] = "auto"
    """For `slurm`: work `inside` the current allocation, or `submit` jobs. `auto` is inside, if there is one."""
    device: DeviceChoice = "auto"
    """`auto` is the kind of accelerator that the workers' machines have, or else `cpu`."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The type that models compute in. `auto` is bfloat16 on an accelerator that has it, and otherwise float32."""
    processes: Count = "auto"
    """Training processes. `auto` is one per device, or one on a CPU."""
    strategy: Literal["auto", "ddp", "zero2", "zero3", "fsdp2"] = "auto"
    """How processes share the training. `auto` is the fastest that [fits](memory.md), or the ZeRO stage of
    `compute.deepspeed`."""
    offload: Literal["none", "optimizer", "all"] = "none"
    """What ZeRO and FSDP2 keep in the host's memory: Adam's state, or the weights too."""
    deepspeed: Annotated[str | None, PATH] = None
    """A DeepSpeed JSON file of your own."""
    tensor_parallel: PositiveInt = 1
    """The devices of each vLLM shard in inference."""
    intake: StageCompute = StageCompute()
    """The `env`, `setup`, `sbatch` and `collective_timeout_minutes` of intake, added to those above."""
    train: StageCompute = StageCompute()
    """The same for training."""
    infer: StageCompute = StageCompute()
    """The same for inference, the baseline and the test."""

    @model_validator(mode="after")
    def _has_a_hostfile(self) -> Self:
        if self.launcher == "hostfile" and not self.hostfile:
            raise ValueError("the launcher `hostfile` needs compute.hostfile")
        return self

    def of_stage(self, kind: StageKind) -> StageCompute:
        own: StageCompute = getattr(self, kind)
        return StageCompute(
            env=self.env | own.env,
            setup=self.setup + own.setup,
            sbatch=self.sbatch | own.sbatch,
            collective_timeout_minutes=own.collective_timeout_minutes or self.collective_timeout_minutes,
        )
