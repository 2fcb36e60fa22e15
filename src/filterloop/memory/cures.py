"""Refusing a stage that cannot fit, with the cheapest changes after which its plan does."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from filterloop.config.section import Section
from filterloop.config.training import LoraConfig
from filterloop.devices import ACCELERATORS
from filterloop.memory.plan import MemoryPlan, plan_memory
from filterloop.memory.vllm_budget import fixed_share
from filterloop.memory.workloads import GIB, SETTINGS_BLOCKS, TITLES, Workload

_Block = TypeVar("_Block", bound=Section)
Settings = dict[str, Any]

_MORE_DEVICES = (2, 4, 8, 16, 32, 64, 128, 256)
_MOST_ON_ONE_HOST = 8
_SMALLER_PASSES = (4096, 2048, 1024)
_SMALLER_BATCHES = (32, 16, 8, 4, 2, 1)


@dataclass(frozen=True)
class Change:
    settings: Settings = field(default_factory=dict)
    """New values, by their dotted keys in the stage's own config."""
    devices: int | None = None
    reward_models_on_cpu: bool = False

    def __or__(self, other: "Change") -> "Change":
        on_cpu = self.reward_models_on_cpu or other.reward_models_on_cpu
        return Change(self.settings | other.settings, other.devices or self.devices, on_cpu)

    def applied_to(self, work: Workload) -> Workload:
        config = work.config
        for key, value in self.settings.items():
            config = _with(config, key, value)
        hardware = replace(work.hardware, processes=self.devices or work.hardware.processes)
        judges = () if self.reward_models_on_cpu else work.reward_models
        return replace(work, config=config, hardware=hardware, reward_models=judges)


@dataclass(frozen=True)
class Cure:
    change: Change
    plan: MemoryPlan

    @property
    def overrides(self) -> list[str]:
        """The changed settings, written as `--set` takes them."""
        block = SETTINGS_BLOCKS.get(self.plan.work.kind, "train")
        settings = {key.replace("train.lora", f"{block}.lora"): value for key, value in self.change.settings.items()}
        return [f"{key}={_as_yaml(value)}" for key, value in settings.items()]

    def __str__(self) -> str:
        work, steps = self.plan.work, []
        if devices := self.change.devices or self.change.settings.get("compute.tensor_parallel"):
            steps.append(f"{devices} {_noun(work)}s")
        if "train.lora" in self.change.settings:
            steps.append("LoRA")
        if self.change.reward_models_on_cpu:
            steps.append("`options: {device: cpu}` for the reward model")
        if "compute.offload" in self.change.settings:
            steps.append(f"offload of {gib(self.plan.offloaded)} to the host")
        what, options = " and ".join(steps), " ".join(f"--set {_quoted(one)}" for one in self.overrides)
        return f"{': '.join(filter(None, (what, options)))} ({gib(self.plan.peak)})"


def gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"


def why_it_cannot_fit(plan: MemoryPlan, title: str | None = None) -> str | None:
    if plan.fits:
        return None
    work, noun = plan.work, _noun(plan.work)
    assert work.hardware.device_bytes
    if plan.vllm and plan.vllm.shortfall:
        given = plan.vllm.share * work.hardware.device_bytes
        setting = "train.vllm_memory_share" if work.trains else "infer.vllm.gpu_memory_utilization"
        cause = f"{setting} gives vLLM {gib(given)}, and it needs {gib(given + plan.vllm.shortfall)}"
    else:
        phase, parts = max(plan.phases.items(), key=lambda item: sum(item[1].values()))
        largest = sorted(parts.items(), key=lambda item: -item[1])
        listed = ", ".join(f"{part_title(name)} {size / GIB:.1f}" for name, size in largest if size >= GIB / 20)
        count, under = work.hardware.processes, f" under {plan.strategy}" if plan.strategy else ""
        where = f"each of {count} {noun}s" if count > 1 else f"a {noun}"
        cause = (
            f"its {phase} needs {gib(plan.peak)} of {where} with {gib(work.hardware.device_bytes)}{under} ({listed})"
        )
    lines = [f"  - {cure}" for cure in cures(work)]
    advice = "It fits with any of these, the cheapest first:" if lines else f"Use a smaller model, or larger {noun}s."
    return "\n".join([f"{title or TITLES[work.kind]} cannot fit: {cause}.", advice, *lines])


def part_title(part: str) -> str:
    return "vLLM" if part == "vllm" else part.replace("_", " ")


def cures(work: Workload) -> list[Cure]:
    """Return the smallest change of each kind that fits. Changes that keep the result and the machine come first."""
    found: list[Cure] = []
    for kind in _costly_changes(work):
        plans = [
            Cure(change, plan_memory(change.applied_to(work)))
            for costly in kind
            for change in (costly | free for free in _free_changes(costly.applied_to(work)))
        ]
        # A plan that only just fits is the last resort.
        fitting = [cure for cure in plans if cure.plan.has_room] or [cure for cure in plans if cure.plan.fits]
        if fitting and not any(_includes(fitting[0].change, earlier.change) for earlier in found):
            found.append(fitting[0])
            if kind == [Change()] and fitting[0].plan.has_room:
                break
    return found


def _includes(change: Change, other: Change) -> bool:
    """Whether `change` only adds to the other."""
    is_beyond = (change.devices or 0) >= (
        other.devices or 0
    ) and change.reward_models_on_cpu >= other.reward_models_on_cpu
    return is_beyond and other.settings.items() <= change.settings.items()


def _free_changes(work: Workload) -> Iterator[Change]:
    """Yield the changes that cost nothing but time, first alone and then together."""
    config, steps = work.config, list[Settings]()
    train, compute = config.train, config.compute
    if work.uses_vllm and fixed_share(work):
        steps.append(
            {"train.vllm_memory_share": "auto"} if work.trains else {"infer.vllm.gpu_memory_utilization": None}
        )
    if work.trains and compute.offload == "none" and (compute.strategy != "auto" or compute.deepspeed):
        steps.append({"compute.strategy": "auto"} | _without_deepspeed_file(work))
    if work.trains and train.gradient_checkpointing is False:
        steps.append({"train.gradient_checkpointing": True})
    if work.generates and work.runtime.engine == "transformers":
        steps += [{"infer.batch_size": size} for size in _SMALLER_BATCHES if size < config.infer.batch_size]
    if work.trains:
        steps += [{"train.micro_batch_tokens": size} for size in _SMALLER_PASSES if size < train.micro_batch_tokens]
    yield Change()
    yield from map(Change, steps)
    together = Change()
    for step in steps:
        together |= Change(step)
        yield together


def _costly_changes(work: Workload) -> list[list[Change]]:
    """Return the changes that cost hardware or alter the result, by kind, and within a kind from the smallest."""
    config, kinds = work.config, [[Change()]]
    on_cpu = [[Change(reward_models_on_cpu=True)]] if work.reward_models else []
    if not work.trains:
        counts = [count for count in _MORE_DEVICES if config.tensor_parallel < count <= _MOST_ON_ONE_HOST]
        key = "infer.vllm.tensor_parallel_size" if "tensor_parallel_size" in config.infer.vllm else None
        wider = [Change({"compute.tensor_parallel": count} | ({key: count} if key else {})) for count in counts]
        return kinds + ([wider] if work.uses_vllm else []) + on_cpu
    more = [
        Change({} if config.compute.processes == "auto" else {"compute.processes": count}, devices=count)
        for count in _MORE_DEVICES
        if count > work.hardware.processes
    ]
    lora = [] if config.train.lora else [Change({"train.lora": LoraConfig()})]
    offloads = []
    if work.model.can_be_sharded:
        sharded = {"compute.strategy": "fsdp2"} | _without_deepspeed_file(work)
        offloads = [Change(sharded | {"compute.offload": what}) for what in ("optimizer", "all")]
    kinds += [lora, offloads, more, *on_cpu]
    return [*kinds, [adapters | devices for adapters in lora for devices in more]]


def _without_deepspeed_file(work: Workload) -> Settings:
    return {"compute.deepspeed": None} if work.config.compute.deepspeed else {}


def _with(block: _Block, key: str, value: object) -> _Block:
    name, _, rest = key.partition(".")
    if rest:
        inner = getattr(block, name)
        value = inner | {rest: value} if isinstance(inner, dict) else _with(inner, rest, value)
    return block.model_copy(update={name: value})


def _as_yaml(value: object) -> str:
    return "{}" if isinstance(value, Section) else "null" if value is None else str(value).lower()


def _quoted(override: str) -> str:
    return f"'{override}'" if "{" in override else override


def _noun(work: Workload) -> str:
    return "CPU" if work.on_cpu else ACCELERATORS[work.runtime.device].noun
