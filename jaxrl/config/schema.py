"""Every config key, with its default and its meaning. docs/config.md is generated from this file."""

import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, WrapValidator, model_validator

from jaxrl.config.lessons import Lessons
from jaxrl.config.mlagents.schema import MLAgentsConfig
from jaxrl.config.references import read_wrappers
from jaxrl.config.unity import UNITY, UnityConfig
from jaxrl.config.values import Count, Fraction, Named, NonNegative, Number, Positive, Section, Whole, Word, flatten

PathText = Annotated[str, BeforeValidator(lambda path: os.fspath(path) if isinstance(path, os.PathLike) else path)]
Schedule = Annotated[Literal["constant", "linear", "cosine"], Word]
EVAL = "eval/"  # before the name of each metric of an evaluation in training
_MOST_LAYERS = 1000  # each is traced and compiled on its own
# Runs that differ only in keys that begin with these are seeds of one experiment.
NOT_SETTINGS = ("seed", "platform", "devices", "checkpoint.", "wandb.", "env.worker", "env.max_restarts", "env.python")
NOT_IN_WEIGHTS = ("teammates", "init", "initial_std", "precision")  # network keys that may change for trained weights


class SignalConfig(Section):
    strength: NonNegative
    steps: Count | None = None
    """`strength` falls linearly, to zero at this many decisions. With `null` it stays."""

    def strength_at(self, decisions: int) -> float:
        return self.strength * max(1 - decisions / self.steps, 0) if self.steps else self.strength


class IntrinsicConfig(SignalConfig):
    strength: NonNegative = 0.01
    """What a decision earns that leads to twice the usual novelty, in spreads of the world's own returns."""
    gamma: Fraction = 0.99
    """The discount of this bonus, per decision."""


class ImitationConfig(SignalConfig):
    demos: Annotated[PathText, Field(min_length=1)]
    """The [demonstrations](imitation.md#demonstrations): a table, a `.demo` file, a folder of those, or `minari:ID`."""


class GailConfig(ImitationConfig):
    strength: NonNegative = 0.01
    """The weight of its reward, in the units of the world's own. A decision that might as well be the expert's earns
    0.69 times this."""
    use_actions: bool = True
    """Compare observations and actions, and not observations alone."""
    learning_rate: Positive | None = None
    """Of the discriminator. `null` is the policy's."""


class CloningConfig(ImitationConfig):
    strength: NonNegative = 1
    """The weight of its loss, beside PPO's."""
    steps: Count | None = 100_000
    """`strength` falls linearly, to zero at this many decisions. With `null` it stays."""


def _switch(value: object) -> object:
    return {} if value is True else None if value is False else value


class SignalsConfig(Section):
    auto: bool = True
    """Turn on `rnd` for a while and keep all actions in use, if the world's rewards
    [lead nowhere](learning.md#exploration). It is off where any other signal is given."""
    rnd: Annotated[IntrinsicConfig | None, BeforeValidator(_switch)] = None
    """A [bonus](learning.md#exploration) for observations unlike those seen so far. `true` turns it on, as does
    setting any of its keys."""
    curiosity: Annotated[IntrinsicConfig | None, BeforeValidator(_switch)] = None
    """The same for actions whose effect was not foreseen. It has the keys of `rnd`."""
    gail: Annotated[GailConfig | None, BeforeValidator(_switch)] = None
    """A [reward](imitation.md#during-ppo) for decisions that look like those of demonstrations."""
    cloning: Annotated[CloningConfig | None, BeforeValidator(_switch)] = None
    """A [loss](imitation.md#during-ppo) for acting otherwise than demonstrations do."""
    world_reward: bool = True
    """Learn from the world's rewards. Without them only the signals teach, and the world's are still reported."""

    @model_validator(mode="before")
    @classmethod
    def _a_choice_ends_auto(cls, value: object) -> object:
        return {"auto": False} | value if isinstance(value, dict) and value else value

    @property
    def names(self) -> list[str]:
        return [name for name, settings in self if isinstance(settings, SignalConfig)]


def _dotted(value: object) -> object:
    """The override `network.encoders.obs.map=cnn` arrives nested, and `obs.map` is one name."""
    return flatten(value) if isinstance(value, dict) else value or {}


def _or_reference(value: object, otherwise: Callable[[object], str]) -> str:
    return value.strip() if isinstance(value, str) and ":" in value else otherwise(value)


def _mask_path(path: str) -> str:
    if not path.startswith(("obs.", "info.")):
        raise ValueError("should begin with obs. or info., as in obs.legal_moves")
    return path


Patterns = Annotated[list[str], BeforeValidator(lambda v: [str(p) for p in (v if isinstance(v, list) else [v])])]


class EnvConfig(Section):
    id: str = "arena"
    """The world: `arena`, `ecosystem`, `walk`, `FILE.py:factory`, `package.module:factory`, `gymnasium:ID`,
    `pettingzoo:ID`, `envpool:ID`, `jaxmarl:NAME`, `gymnax:ID`, `craftax:ID`, `pgx:ID`, `jumanji:ID`, `brax:ID`,
    `unity:PATH` or `unity:editor`."""
    python: PathText | None = None
    """[Another interpreter](python-environments.md#in-its-own-interpreter) for a Python environment, such as
    `sim-venv/bin/python`. It needs neither jaxrl nor JAX."""
    kwargs: Annotated[dict[str, object], Named] = {}
    """Keyword arguments for the world's factory."""
    wrappers: Annotated[list[Any], BeforeValidator(read_wrappers)] = []
    """[Wrappers](environments.md#wrappers) for each world, innermost first. Each is `package.module:Wrapper` or
    `FILE.py:Wrapper`, alone or with a dict of its arguments."""
    params: Annotated[dict[str, Lessons], Named] = {}
    """Named numbers that reach the world as it runs. Each is a constant, a sampler such as `{uniform: [0, 2]}`,
    or a list of lessons."""
    num_envs: Count = 64
    """How many worlds run side by side. For Unity it is the number of builds, and 1 unless it is set. Python
    worlds are [fewer](learning.md#keys-that-follow-the-world). On an accelerator, a run of JAX worlds
    [chooses](accelerators.md#sizes) this, `ppo.rollout_length` and `ppo.minibatch_size`, unless one of them is set."""
    capacity: Count | None = None
    """For a Python environment: the most agents that a world may hold at once. Unset, it is inferred and
    grows when more appear, at the price of a rare recompilation."""
    workers: Whole = 0
    """For a Python environment: how many processes step the worlds. With 0 the trainer's own does, but
    `python` always has one."""
    worker_timeout: Positive = 60
    """A worker that takes longer than this many seconds over a tick is restarted."""
    max_restarts: Whole = 10
    """The run saves and stops when workers or Unity builds need more restarts than this within an hour."""
    max_episode_ticks: Count | None = None
    """Truncates an episode after this many ticks, for a world that may never end. A Unity scene is reset whole."""
    duration: str | None = None
    """The entry of `info` that says how long each step took, where [steps vary in length](learning.md#time). A
    `SlotEnv` gives `TimeStep.duration` instead."""
    shared_reward: bool = False
    """The per-agent reward is really the team's: its mean over the members becomes the team reward, which
    a member goes on earning after its death."""
    teams: Annotated[dict[str, Patterns], Named] = {}
    """For a world with named agents: team names, each with its agents' id patterns, such as
    `{red: "red_*", blue: "blue_*"}`. Without it, all agents are one team."""
    mask: Annotated[str, AfterValidator(_mask_path)] | None = None
    """Where the [action mask](python-environments.md#masks-and-observations) is, if it is in none of the usual places:
    `obs.KEY` or `info.KEY`, with more dots for nested keys."""
    on_empty_mask: Annotated[Literal["error", "allow"], Word] = "error"
    """What to do when a mask forbids every action of a branch: stop, or allow them all and count it in
    the metric `empty_masks`."""

    @model_validator(mode="before")
    @classmethod
    def _one_scene(cls, value: object) -> object:
        return {"num_envs": 1} | value if isinstance(value, dict) and str(value.get("id")).startswith(UNITY) else value

    @model_validator(mode="after")
    def _no_time_in_a_scene(self) -> Self:
        if self.duration and self.id.startswith(UNITY):
            raise ValueError("takes no `duration` for Unity as scenes are discounted by decision")
        return self


class NetworkConfig(Section):
    hidden: Count = 128
    """The width of every layer."""
    layers: Annotated[Whole, Field(le=_MOST_LAYERS)] = 1
    """How many dense layers come before the memory. With 0 it reads the encoded observation directly."""
    layer_norm: bool = True
    """[Normalise](learning.md#scales) the units of the dense layers and of the critic's head, so that no prediction
    grows without limit."""
    encoders: Annotated[dict[str, str], BeforeValidator(_dotted)] = {}
    """Encoders for parts of the observation (`obs`, or `obs.KEY`), where the one chosen from the space is not
    wanted: `mlp`, `cnn`, `embedding`, `attention`, or your own module as `FILE.py:Module`."""
    pointers: Annotated[dict[str, str] | None, BeforeValidator(lambda value: value and _dotted(value))] = None
    """Branches of the action that [choose a row](networks.md#pointers) of a list of entities, as in
    `{action.target: obs.enemies}`. With `null`, any branch whose size fits a list can learn to. `{}` turns that off."""
    channels: Annotated[Literal["auto", "first", "last", "square"], Word] = "auto"
    """Which axis of a [picture](networks.md#pictures) holds its channels or frames. `square` is the narrower guess
    that runs of format version 1 keep."""
    cnn: Annotated[Literal["small", "wide", "residual", "fine", "none"], Word] = "small"
    """[Which network](networks.md#pictures) a picture gets. With `none` it is read as a flat vector."""
    goals: bool = True
    """Let Unity's goal sensors [scale](networks.md#goals) the units of the dense layers, beside being read."""
    memory: Annotated[Literal["lstm", "gru", "mingru", "traces", "none"], Word, WrapValidator(_or_reference)] = "lstm"
    """What an agent remembers with, from its birth to its end. It may also be [your own](extending.md#a-memory), as
    `FILE.py:Module`."""
    memory_units: Count | None = None
    """The width of the memory. `null` is `hidden`."""
    memory_layers: Annotated[Count, Field(le=_MOST_LAYERS)] = 2
    """How many layers `mingru` and `traces` stack. The other memories have one."""
    critic: Annotated[Literal["shared", "separate", "world_state", "team"], Word] = "shared"
    """`shared` reads the actor's memory. `separate` has its own encoder and memory, at twice the cost.
    `world_state` is separate and also reads the environment's `world_state`. `team` is separate and also
    attends over what the living team-mates observe."""
    teammates: Count = 8
    """How many team-mates of each group a `team` critic attends over, at most. It is always told their number."""
    precision: Annotated[Literal["float32", "bfloat16"], Word] = "float32"
    """Of the hidden layers' matrix products, and on an [accelerator](accelerators.md#precision) of their outputs too.
    Unless it is set, a run on a card from Ampere on takes `bfloat16`. Weights and sums stay float32, as do loaded and
    exported policies."""
    normalize_observations: bool = True
    """Scale Box observations by the running mean and variance of those that were decided on."""
    least_spread: Annotated[float, Field(ge=1e-15, le=1e15)] = 1e-10
    """An observation that varies by less is [not magnified](learning.md#scales) to a spread of 1."""
    normalize_values: bool = True
    """Let the critic predict in units of the returns' running spread, so that reward scale does not matter."""
    init: Literal["orthogonal", "fan_in"] = "orthogonal"
    """`fan_in` starts with larger weights, as ML-Agents does, which suit its small learning rates."""
    initial_std: Positive = 0.6
    """The starting spread of continuous actions, where 1 is half the range of a bounded Box. With more than two
    of them it is [lower](learning.md#keys-that-follow-the-world)."""

    @property
    def users_code(self) -> list[str]:
        """What has to be imported in order to build it."""
        return [name for name in (*self.encoders.values(), self.memory) if ":" in name]

    def with_references(self, change: Callable[[str], str]) -> Self:
        encoders = {part: change(name) for part, name in self.encoders.items()}
        return self.model_copy(update={"encoders": encoders, "memory": change(self.memory)})


class PPOConfig(Section):
    rollout_length: Count = 64
    """Ticks of every world between updates. [Rules](learning.md#keys-that-follow-the-world) may choose another."""
    stagger: bool = True
    """Bring worlds [out of step](learning.md#worlds-in-step) if all their episodes have one length, above
    `rollout_length` and 100 ticks."""
    overlap: bool = False
    """In Python worlds, [learn while the next rollout is played](python-environments.md#overlap), with weights that are
    one update old."""
    sequence_length: Count = 16
    """Decisions in a packed row, which is how far gradients flow back through the memory. The memory
    itself lasts for the whole life."""
    minibatch_size: Count = 1024
    """Decisions in a gradient step, at most. It is rounded down to whole rows, and is at least one row.
    [Rules](learning.md#keys-that-follow-the-world) may choose another."""
    epochs: Count = 2
    """How often each decision is trained on. In Python worlds it is 4."""
    optimizer: Annotated[Literal["adam", "muon"], Word] = "adam"
    """`muon` orthogonalises the steps of the hidden matrices. Each step costs more, so it is the default only
    where it [needs fewer decisions](results.md#ablations): for images, and in Python worlds for continuous actions."""
    learning_rate: NonNegative = 2e-3
    """The step size at the start of the run."""
    learning_rate_schedule: Schedule = "linear"
    """`linear` and `cosine` fall to zero at `total_steps`."""
    gamma: Fraction = 0.99
    """The discount for the [usual time](learning.md#time) between an agent's decisions."""
    gae_lambda: Fraction = 0.95
    """How far advantages trust real rewards (1) over the critic (0)."""
    pool_rewards: bool = False
    """Learn as if each agent's own reward were its team's, so that it also earns its team-mates'. Reported returns
    stay as they are."""
    advantage_floor: NonNegative = 0.25
    """Advantages are divided by their spread, but by no less than this many spreads of the returns, so that the
    critic's noise is not taken for a signal."""
    clip: Positive = 0.2
    """How far an action's probability ratio may move from 1 before its gradient stops."""
    clip_schedule: Schedule = "constant"
    """As `learning_rate_schedule`, for `clip`."""
    final_clip: NonNegative = 0
    """Where a falling `clip` ends."""
    entropy_coef: NonNegative = 0.015
    """The weight of the bonus for keeping actions varied. With continuous actions it is 0.01."""
    entropy_coef_schedule: Schedule = "constant"
    """As `learning_rate_schedule`, for `entropy_coef`. With continuous actions it is `linear`."""
    value_coef: NonNegative = 0.5
    """The weight of the critic's loss."""
    adam_epsilon: Positive = 1e-5
    """Added to the root of Adam's mean square. Weights whose gradients are smaller than this learn more slowly."""
    max_grad_norm: Positive | None = 0.5
    """Gradients are scaled down to this global norm. `null` turns that off."""
    target_kl: Positive | None = None
    """Ends an update early, once a minibatch's approximate KL divergence passes 1.5 times this."""
    max_skipped_steps: Whole = 100
    """A gradient step that is not finite is skipped. The run stops after more than this many are skipped
    with no clean update between them."""


def _player(value: object) -> object:
    if not (value is None or isinstance(value, str | os.PathLike) or callable(value)):
        raise ValueError("should be a path or FILE.py:function")
    return os.fspath(value) if isinstance(value, os.PathLike) else value


class GroupConfig(Section):
    agents: Patterns = []
    """For a world with named agents: the id patterns of this group's, such as `archer_*`. Agents that
    match no group are grouped by their spaces."""
    random: bool = False
    """The group picks random allowed actions and learns nothing: a baseline, or an opponent."""
    plays: Annotated[Any, BeforeValidator(_player)] = None
    """[Who plays the group](evaluation.md#frozen-and-scripted-players), which then learns nothing: an earlier run's
    folder or checkpoint, an exported safetensors file, or a function as `FILE.py:function`."""
    network: Annotated[dict[str, object], Named] = {}
    """`network` keys that differ for this group."""
    signals: Annotated[dict[str, object], Named] = {}
    """`signals` keys that differ for this group. Each signal is given whole, or as `null` to do without it."""
    ppo: Annotated[dict[str, object], Named] = {}
    """`ppo` keys that differ for this group, except `rollout_length`, `stagger` and `overlap`. Groups in one team
    share `gamma` and `gae_lambda`."""

    @model_validator(mode="after")
    def _one_player(self) -> Self:
        if self.random and self.plays is not None:
            raise ValueError("takes either `random` or `plays`")
        return self


class SelfPlayConfig(Section):
    enabled: bool = False
    """Train one team against past policies on the others. `self_play: true` turns it on, as does setting any
    other key here."""
    pool_size: Count = 10
    """How many past policies can be met. A new one replaces the oldest."""
    snapshot_every: Count | None = None
    """Decisions between additions to the pool. `null` is a twentieth of `total_steps`."""
    latest_share: Fraction = 0.5
    """The share of episodes in which the opponent is the latest policy itself."""
    sampling: Annotated[Literal["uniform", "hardest"], Word] = "uniform"
    """How a past opponent is drawn. `hardest` favours those that the latest policy does worst against."""
    turn_length: Count | None = None
    """Teams take turns to learn, for this many decisions each. With `null` the side is drawn for each episode."""
    both_sides: bool = False
    """While teams take turns, the others learn too from the episodes in which the latest policy plays them. A Unity
    scene turns it on if all its teams have the same behaviours."""
    initial_elo: Number = 1200
    """Everyone's first rating."""
    elo_k: Positive = 16
    """The most that one match can move a rating."""

    @model_validator(mode="before")
    @classmethod
    def _any_key_enables(cls, value: object) -> object:
        return {"enabled": True} | value if isinstance(value, dict) else value or {"enabled": False}


class EvalConfig(Section):
    every: Count | None = None
    """[Evaluate](evaluation.md#during-training) the current policy after this many decisions, and at the end."""
    episodes: Count = 32
    """How many episodes each evaluation plays. They are the same every time."""
    seed: Annotated[Whole, Field(lt=2**32)] = 0
    """Chooses those episodes, whatever the run's own `seed`."""
    deterministic: bool = False
    """Take the most likely actions instead of drawing them."""
    patience: Count | None = None
    """Stop the run after this many evaluations in a row that do not beat the best."""
    kwargs: Annotated[dict[str, object], Named] = {}
    """Entries of `env.kwargs` that differ for the evaluation's worlds. Nested ones merge key by key."""


class CheckpointConfig(Section):
    every_seconds: NonNegative = 60
    """The time between checkpoints. 0 saves after every update. A run always saves when it ends."""
    keep: Count = 3
    """How many checkpoints to keep. Each also holds the best policy so far."""
    best_by: str | None = None
    """The metric, smoothed over about ten updates, whose highest value marks the best policy:
    `episode_return`, `life_return` or `life_length`, the last two also with `ended_` or `cut_` in front, a group's own
    as `NAME/life_return`, or one of the environment's `stats`. As `eval/NAME` it is that of an evaluation, unsmoothed.
    `null` is `episode_return`, or under self-play `elo`; with `eval.patience` it is `eval/episode_return` or
    `eval/score`. A default return is that of [the groups that learn](runs.md#the-best-policy)."""


class WandbConfig(Section):
    project: str | None = None
    """Also log the metrics to this Weights & Biases project. It needs the extra `wandb`, whose own `WANDB_*`
    variables set the rest."""


class Config(Section):
    seed: Annotated[Whole, Field(lt=2**32)] = 0
    """Seeds the weights, the worlds and the actions."""
    total_steps: Count = 1_000_000
    """The run ends with the update that reaches this many decisions. A run that [sizes itself](accelerators.md#sizes)
    raises it too, unless it is set."""
    platform: Annotated[Literal["auto", "cpu", "gpu", "tpu"], Word] = "auto"
    """What to run on. `auto` takes a GPU or TPU when there is one."""
    devices: Count | None = None
    """The most devices that each process uses. `null` is all of them."""
    init_from: str | None = None
    """An earlier run's folder, or one of its checkpoints, whose weights a new run starts from."""
    env: EnvConfig = EnvConfig()
    network: NetworkConfig = NetworkConfig()
    ppo: PPOConfig = PPOConfig()
    signals: SignalsConfig = SignalsConfig()
    limits: Annotated[dict[str, Number], Named] = {}
    """[Bounds on costs](costs.md), such as `{cost: 25}`: a life's sum of `info["cost"]`, or of
    `TimeStep.costs["cost"]`, is kept at or below that on average."""
    groups: Annotated[dict[str, GroupConfig], Named] = {}
    self_play: SelfPlayConfig = SelfPlayConfig(enabled=False)
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    wandb: WandbConfig = WandbConfig()
    unity: UnityConfig = UnityConfig()

    _lines: dict[tuple[str, ...], str] = PrivateAttr(default_factory=dict)  # each key's file and line, for errors
    _origins: dict[str, str] = PrivateAttr(default_factory=dict)  # the file, override or rule that gave each key
    _mlagents: MLAgentsConfig | None = PrivateAttr(None)
    _overrides: dict[str, object] = PrivateAttr(default_factory=dict)  # kept to translate `_mlagents` again for a scene
    _is_only_played: bool = PrivateAttr(False)
    _keeps_steps: bool = PrivateAttr(False)
    _is_stored: bool = PrivateAttr(False)  # it was read from a run's own file

    @property
    def mlagents(self) -> MLAgentsConfig | None:
        """The trainer config of ML-Agents that this was translated from, if any."""
        return self._mlagents

    @property
    def is_unity(self) -> bool:
        return self.env.id.startswith(UNITY)

    @property
    def best_by(self) -> str:
        default = (
            self.default_eval_metric if self.eval.patience else "elo" if self.self_play.enabled else "episode_return"
        )
        return self.checkpoint.best_by or default

    @property
    def default_eval_metric(self) -> str:
        return EVAL + ("score" if self.self_play.enabled else "episode_return")

    @property
    def signal_names(self) -> list[str]:
        """Those that the config gives to any group."""
        sections = [self.signals, *(self.for_group(name).signals for name in self.groups)]
        return list(dict.fromkeys(name for section in sections for name in section.names))

    @property
    def networks(self) -> list[NetworkConfig]:
        """The shared one, and that of each group in the config."""
        return [self.network, *(self.for_group(name).network for name in self.groups)]

    def is_fixed(self, group: str) -> bool:
        """Whether the group is played by something that does not learn."""
        return group in self.groups and (self.groups[group].random or self.groups[group].plays is not None)

    def is_set(self, name: str) -> bool:
        """Whether `KEY` or `SECTION.KEY` was given a value, even if that equals its default."""
        section, _, key = name.rpartition(".")
        return key in (getattr(self, section) if section else self).model_fields_set

    def with_keys(self, keys: Mapping[str, object]) -> Self:
        """A copy with new values for `KEY` or `SECTION.KEY`. They are not validated."""
        for name, value in keys.items():
            section, _, key = name.rpartition(".")
            update = {section: getattr(self, section).model_copy(update={key: value})} if section else {key: value}
            self = self.model_copy(update=update)
        return self

    def with_defaults(self, keys: Mapping[str, object]) -> Self:
        """As `with_keys`, but keys that are set keep their values."""
        return self.with_keys({name: value for name, value in keys.items() if not self.is_set(name)})

    def for_playing(self, most_worlds: int) -> Self:
        """For worlds that are played and not learnt from."""
        count, workers = min(self.env.num_envs, most_worlds), self.env.workers if most_worlds > 1 else 0
        config = self.with_keys({"ppo.stagger": False, "env.num_envs": count, "env.workers": workers})
        config._is_only_played = True
        return config

    @property
    def is_only_played(self) -> bool:
        return self._is_only_played

    def keeping_steps(self) -> Self:
        """For Python worlds whose decisions are recorded, each with its info."""
        config = self.model_copy()
        config._keeps_steps = True
        return config

    @property
    def keeps_steps(self) -> bool:
        return self._keeps_steps

    def for_group(self, name: str) -> Self:
        """This config with the group's own `network`, `ppo` and `signals` keys in force."""
        group = self.groups.get(name, GroupConfig())
        sections = {key: dict(getattr(self, key)) | getattr(group, key) for key in ("network", "ppo", "signals")}
        return self.model_validate(dict(self) | sections)
