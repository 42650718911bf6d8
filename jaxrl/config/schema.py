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
    """`strength` falls linearly to zero over this many decisions. With `null` it stays constant."""

    def strength_at(self, decisions: int) -> float:
        return self.strength * max(1 - decisions / self.steps, 0) if self.steps else self.strength


class IntrinsicConfig(SignalConfig):
    strength: NonNegative = 0.01
    """The bonus of a decision with twice the mean novelty, in standard deviations of the world's own returns."""
    gamma: Fraction = 0.99
    """The discount factor of this bonus, per decision."""


class ImitationConfig(SignalConfig):
    demos: Annotated[PathText, Field(min_length=1)]
    """The [demonstrations](imitation.md#demonstrations): a table, a `.demo` file, a folder of those, or `minari:ID`."""


class GailConfig(ImitationConfig):
    strength: NonNegative = 0.01
    """The weight of the GAIL reward, in the units of the world's reward. A decision that the discriminator cannot tell
    from the expert's earns 0.69 times this."""
    use_actions: bool = True
    """Show the discriminator the actions as well as the observations."""
    learning_rate: Positive | None = None
    """The discriminator's learning rate. With `null` it is the policy's."""


class CloningConfig(ImitationConfig):
    strength: NonNegative = 1
    """The weight of the cloning loss, which is added to PPO's loss."""
    steps: Count | None = 100_000
    """`strength` falls linearly to zero over this many decisions. With `null` it stays constant."""


def _switch(value: object) -> object:
    return {} if value is True else None if value is False else value


class SignalsConfig(Section):
    auto: bool = True
    """Turn on [exploration](learning.md#exploration) for a while if the world's rewards give nothing to learn from.
    Setting any other key of `signals`, or passing your own signal, turns this off."""
    rnd: Annotated[IntrinsicConfig | None, BeforeValidator(_switch)] = None
    """Random network distillation: a [bonus](learning.md#exploration) for observations unlike those seen so far. `true`
    turns it on, as does setting any of its keys."""
    curiosity: Annotated[IntrinsicConfig | None, BeforeValidator(_switch)] = None
    """A bonus for actions whose effect a learnt model did not predict. It has the same keys as `rnd`."""
    gail: Annotated[GailConfig | None, BeforeValidator(_switch)] = None
    """GAIL: a [reward](imitation.md#during-ppo) for decisions that resemble those in demonstrations."""
    cloning: Annotated[CloningConfig | None, BeforeValidator(_switch)] = None
    """Behavioural cloning: a [loss](imitation.md#during-ppo) for acting differently from demonstrations."""
    world_reward: bool = True
    """Learn from the world's rewards. With `false` only the signals teach, but the rewards are still logged."""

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
    """Keyword arguments for the function or class that makes the environment."""
    wrappers: Annotated[list[Any], BeforeValidator(read_wrappers)] = []
    """[Wrappers](environments.md#wrappers) for each world, innermost first. Each is `package.module:Wrapper` or
    `FILE.py:Wrapper`, alone or with a dict of its arguments."""
    params: Annotated[dict[str, Lessons], Named] = {}
    """Named numbers that are passed to the world while it runs, for curricula and randomisation. Each is a constant, a
    sampler such as `{uniform: [0, 2]}`, or a list of lessons."""
    num_envs: Count = 64
    """How many worlds run side by side. Python worlds have a [lower default](learning.md#keys-that-follow-the-world).
    For Unity it is the number of builds, by default 1. On an accelerator, a run of JAX worlds
    [chooses](accelerators.md#sizes) this key, `ppo.rollout_length` and `ppo.minibatch_size`, unless you set one of
    them."""
    capacity: Count | None = None
    """The most agents that a Python world may hold at once. With `null` the capacity is inferred, and it grows when
    more agents appear, which costs a recompilation."""
    workers: Whole = 0
    """How many worker processes step the worlds of a Python environment. With 0 they run in the trainer's process,
    except that `env.python` always uses at least one worker."""
    worker_timeout: Positive = 60
    """A worker is restarted if one tick takes longer than this many seconds."""
    max_restarts: Whole = 10
    """The run saves and stops when workers or Unity builds need more restarts than this within an hour."""
    max_episode_ticks: Count | None = None
    """Truncate each episode after this many ticks, for a world that may never end. In Unity the whole scene resets."""
    duration: str | None = None
    """The entry of `info` that says how long each step took, where [steps vary in length](learning.md#time). A
    `SlotEnv` gives `TimeStep.duration` instead."""
    shared_reward: bool = False
    """Treat the agents' rewards as one team reward, which is their mean over the team's members. A member goes on
    earning it after its death."""
    teams: Annotated[dict[str, Patterns], Named] = {}
    """The teams of a world with named agents, each with patterns that match its agents' ids, such as
    `{red: "red_*", blue: "blue_*"}`. By default all agents are in one team."""
    mask: Annotated[str, AfterValidator(_mask_path)] | None = None
    """Where to read the [action mask](python-environments.md#masks-and-observations), if it is not found automatically:
    `obs.KEY` or `info.KEY`, with more dots for nested keys."""
    on_empty_mask: Annotated[Literal["error", "allow"], Word] = "error"
    """What to do when a mask forbids every action of a branch: stop with an error, or allow all the actions and count
    the case in the metric `empty_masks`."""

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
    """The number of units in each hidden layer."""
    layers: Annotated[Whole, Field(le=_MOST_LAYERS)] = 1
    """How many dense layers come before the memory. With 0, the memory reads the encoded observation directly."""
    layer_norm: bool = True
    """Apply [LayerNorm](learning.md#scales) in the dense layers and the critic's head, so that value predictions cannot
    grow without limit."""
    encoders: Annotated[dict[str, str], BeforeValidator(_dotted)] = {}
    """Replaces the automatic choice of encoder for parts of the observation (`obs`, or `obs.KEY`). Each value is `mlp`,
    `cnn`, `embedding`, `attention`, or your own module as `FILE.py:Module`."""
    pointers: Annotated[dict[str, str] | None, BeforeValidator(lambda value: value and _dotted(value))] = None
    """Action branches that [choose a row](networks.md#pointers) of a list of entities, as in
    `{action.target: obs.enemies}`. With `null`, any branch whose size fits a list can learn to do so. `{}` turns
    pointers off."""
    channels: Annotated[Literal["auto", "first", "last", "square"], Word] = "auto"
    """Which axis of an [image](networks.md#pictures) holds its channels or frames. `square` is the rule of runs
    with checkpoint format 1, and new runs do not need it."""
    cnn: Annotated[Literal["small", "wide", "residual", "fine", "none"], Word] = "small"
    """The [convolutional network](networks.md#pictures) for images. With `none`, an image is read as a flat vector."""
    goals: bool = True
    """Let Unity's goal sensors [scale](networks.md#goals) the units of the dense layers, as well as being inputs."""
    memory: Annotated[Literal["lstm", "gru", "mingru", "traces", "none"], Word, WrapValidator(_or_reference)] = "lstm"
    """The recurrent cell, whose state lasts for one life. It may also be [your own](extending.md#a-memory), as
    `FILE.py:Module`."""
    memory_units: Count | None = None
    """The number of units in the memory. With `null` it is `network.hidden`."""
    memory_layers: Annotated[Count, Field(le=_MOST_LAYERS)] = 2
    """How many layers `mingru` and `traces` stack. The other memories have one."""
    critic: Annotated[Literal["shared", "separate", "world_state", "team"], Word] = "shared"
    """What the critic reads. `shared` reads the actor's memory. `separate` has its own encoder and memory, at twice the
    cost. `world_state` is separate and also reads the environment's `world_state`. `team` is separate and also attends
    over the observations of living team-mates."""
    teammates: Count = 8
    """The most team-mates from each group that a `team` critic attends over. It is always told how many there are."""
    precision: Annotated[Literal["float32", "bfloat16"], Word] = "float32"
    """The precision of the hidden layers' matrix products, and on an [accelerator](accelerators.md#precision) of their
    outputs too. On NVIDIA GPUs from Ampere on, the default is `bfloat16`. Weights, sums, and loaded or exported
    policies are always float32."""
    normalize_observations: bool = True
    """Normalise Box observations by the running mean and variance of those on which agents decided."""
    least_spread: Annotated[float, Field(ge=1e-15, le=1e15)] = 1e-10
    """The smallest standard deviation that [normalisation](learning.md#scales) divides an observation by."""
    normalize_values: bool = True
    """Normalise the critic's targets by the returns' running moments (PopArt), so that reward scale does not matter."""
    init: Literal["orthogonal", "fan_in"] = "orthogonal"
    """How the weights are initialised. `fan_in` gives larger ones, as in ML-Agents, to suit its small learning
    rates."""
    initial_std: Positive = 0.6
    """The initial standard deviation of continuous actions, where 1 is half the range of a bounded Box. With more than
    two continuous actions the default is [lower](learning.md#keys-that-follow-the-world)."""

    @property
    def users_code(self) -> list[str]:
        """What has to be imported in order to build it."""
        return [name for name in (*self.encoders.values(), self.memory) if ":" in name]

    def with_references(self, change: Callable[[str], str]) -> Self:
        encoders = {part: change(name) for part, name in self.encoders.items()}
        return self.model_copy(update={"encoders": encoders, "memory": change(self.memory)})


class PPOConfig(Section):
    rollout_length: Count = 64
    """Ticks of each world between updates. The default
    [depends on the world](learning.md#keys-that-follow-the-world)."""
    stagger: bool = True
    """[Desynchronise the worlds](learning.md#worlds-in-step) if all their episodes have the same length, and that
    length is above both `rollout_length` and 100 ticks."""
    overlap: bool = False
    """In Python worlds, [learn while the next rollout is played](python-environments.md#overlap). That rollout uses
    weights that are one update old."""
    sequence_length: Count = 16
    """The length of a training sequence, in decisions. Gradients flow back through the memory no further than this
    (truncated BPTT), but the memory itself lasts for the whole life."""
    minibatch_size: Count = 1024
    """The most decisions in one gradient step. It is rounded down to a multiple of `sequence_length`, and is at least
    that. The default [depends on the world](learning.md#keys-that-follow-the-world)."""
    epochs: Count = 2
    """How many times each decision is trained on. In Python worlds the default is 4."""
    optimizer: Annotated[Literal["adam", "muon"], Word] = "adam"
    """`muon` orthogonalises the updates of the hidden matrices. Its steps cost more, so it is the default only where it
    needs fewer decisions: for images, and for continuous actions in Python worlds."""
    learning_rate: NonNegative = 2e-3
    """The learning rate at the start of the run."""
    learning_rate_schedule: Schedule = "linear"
    """How the learning rate changes. `linear` and `cosine` reach zero at `total_steps`."""
    gamma: Fraction = 0.99
    """The discount factor, for the [mean time](learning.md#time) between an agent's decisions."""
    gae_lambda: Fraction = 0.95
    """GAE's λ: 1 relies on observed rewards, and 0 on the critic. In a turn-based game of teams the default is 0.7."""
    pool_rewards: bool = False
    """Train as if each agent's own reward were a team reward, so that it also earns its team-mates' rewards. The logged
    returns do not change."""
    advantage_floor: NonNegative = 0.25
    """Advantages are divided by their standard deviation, or by this fraction of the returns' standard deviation if
    that is larger. It keeps the critic's noise from being magnified."""
    clip: Positive = 0.2
    """PPO's clipping range: how far an action's probability ratio may move from 1 before its gradient stops."""
    clip_schedule: Schedule = "constant"
    """How `clip` changes. `linear` and `cosine` reach `final_clip` at `total_steps`."""
    final_clip: NonNegative = 0
    """The value of `clip` at the end of a `linear` or `cosine` schedule."""
    entropy_coef: NonNegative = 0.015
    """The weight of the entropy bonus. The default is 0.01 for continuous actions, and 0.2 in a game of turns."""
    entropy_coef_schedule: Schedule = "constant"
    """How `entropy_coef` changes, as for the learning rate. With continuous actions the default is `linear`."""
    value_coef: NonNegative = 0.5
    """The weight of the critic's loss."""
    adam_epsilon: Positive = 1e-5
    """Adam's ε. Weights whose gradients are smaller than this learn more slowly."""
    max_grad_norm: Positive | None = 0.5
    """Gradients are clipped to this global norm. `null` turns clipping off."""
    target_kl: Positive | None = None
    """Ends an update early, once a minibatch's approximate KL divergence passes 1.5 times this."""
    max_skipped_steps: Whole = 100
    """A gradient step that is not finite is skipped. The run stops after more than this many skips, counted since the
    last update that skipped none."""


def _player(value: object) -> object:
    if not (value is None or isinstance(value, str | os.PathLike) or callable(value)):
        raise ValueError("should be a path or FILE.py:function")
    return os.fspath(value) if isinstance(value, os.PathLike) else value


class GroupConfig(Section):
    agents: Patterns = []
    """Patterns that match the ids of this group's agents, such as `archer_*`, in a world with named agents. Agents that
    match no group are grouped by their spaces."""
    random: bool = False
    """The group takes random allowed actions and does not learn. Use it as a baseline or an opponent."""
    plays: Annotated[Any, BeforeValidator(_player)] = None
    """A [fixed player](evaluation.md#frozen-and-scripted-players) for the group, which then does not learn: a run
    folder, a checkpoint, an exported safetensors file, or a function as `FILE.py:function`."""
    network: Annotated[dict[str, object], Named] = {}
    """`network` keys that differ for this group."""
    signals: Annotated[dict[str, object], Named] = {}
    """`signals` keys that differ for this group. A signal given here replaces the shared one, and `null` removes it."""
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
    """Train one team while past policies play the others. `self_play: true` turns it on, as does setting any other key
    in this section."""
    pool_size: Count = 10
    """How many past policies are kept as opponents. A new one replaces the oldest."""
    snapshot_every: Count | None = None
    """Decisions between additions to the pool. With `null` it is a twentieth of `total_steps`."""
    latest_share: Fraction = 0.5
    """The share of episodes in which the opponent is the latest policy itself."""
    sampling: Annotated[Literal["uniform", "hardest"], Word] = "uniform"
    """How a past opponent is drawn. `hardest` favours those that the latest policy does worst against."""
    turn_length: Count | None = None
    """Teams take turns to learn, for this many decisions each. With `null`, each episode draws the team that learns."""
    both_sides: bool = False
    """While teams take turns, also learn from the other teams in episodes where the latest policy plays them. It is
    turned on for a Unity scene whose teams all have the same behaviours."""
    initial_elo: Number = 1200
    """The Elo rating at the start of the run."""
    elo_k: Positive = 16
    """Elo's K factor: the most that one match can change a rating."""

    @model_validator(mode="before")
    @classmethod
    def _any_key_enables(cls, value: object) -> object:
        return {"enabled": True} | value if isinstance(value, dict) else value or {"enabled": False}


class EvalConfig(Section):
    every: Count | None = None
    """[Evaluate](evaluation.md#during-training) the policy at this interval, in decisions, and at the end of the
    run."""
    episodes: Count = 32
    """How many episodes each evaluation plays. They are the same every time."""
    seed: Annotated[Whole, Field(lt=2**32)] = 0
    """The seed that chooses the evaluation's episodes. It is independent of the run's `seed`."""
    deterministic: bool = False
    """Take the most likely actions instead of sampling them."""
    patience: Count | None = None
    """Stop the run after this many evaluations in a row that do not beat the best."""
    kwargs: Annotated[dict[str, object], Named] = {}
    """Entries of `env.kwargs` that differ for the evaluation's worlds. Nested ones merge key by key."""


class CheckpointConfig(Section):
    every_seconds: NonNegative = 60
    """Seconds between checkpoints. 0 saves after every update. A run always saves when it ends."""
    keep: Count = 3
    """How many checkpoints to keep. Each also holds the best policy so far."""
    best_by: str | None = None
    """The metric whose highest value, smoothed over about ten updates, marks the
    [best policy](runs.md#the-best-policy). It can be `episode_return`, `life_return` or `life_length` (the last two
    also with the prefix `ended_` or `cut_`), a group's metric such as `NAME/life_return`, or one of the environment's
    `stats`. `eval/NAME` uses an evaluation's metric, without smoothing. The default is the `episode_return` of the
    groups that learn, or `elo` under self-play. With `eval.patience`, those defaults become `eval/episode_return` and
    `eval/score`."""


class WandbConfig(Section):
    project: str | None = None
    """Also log the metrics to this Weights & Biases project. It needs the extra `wandb`. Use the `WANDB_*` environment
    variables for other settings."""


class Config(Section):
    seed: Annotated[Whole, Field(lt=2**32)] = 0
    """The random seed of the weights, the worlds and the actions."""
    total_steps: Count = 1_000_000
    """The training budget, in decisions. The run ends with the update that reaches it. The default is higher in a run
    that [chooses its sizes](accelerators.md#sizes) on an accelerator."""
    platform: Annotated[Literal["auto", "cpu", "gpu", "tpu"], Word] = "auto"
    """The kind of device to train on. `auto` uses a GPU or TPU if there is one."""
    devices: Count | None = None
    """The most devices that each process uses. With `null` it uses all of them."""
    init_from: str | None = None
    """A run folder, a checkpoint or an exported safetensors file whose weights the new run starts from."""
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
