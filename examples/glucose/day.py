"""A day of a virtual patient with type 1 diabetes, from simglucose. It is a simulation study, and no medical advice."""

from __future__ import annotations

from datetime import datetime
from types import SimpleNamespace

import gymnasium
import numpy as np
from simglucose.actuator.pump import InsulinPump
from simglucose.controller.base import Action
from simglucose.patient.t1dpatient import T1DPatient
from simglucose.sensor.cgm import CGMSensor
from simglucose.simulation.env import T1DSimEnv
from simglucose.simulation.scenario_gen import RandomScenario

RATES = (0, 0.5, 1, 2, 4, 8)  # of insulin, in the patient's own basal rates
DECISIONS, READINGS = 48, 10  # in a day, and of the sensor between two decisions
LOW, HIGH = 70, 180  # mg/dL
_INSULIN_DECAY = 0.8  # in half an hour


class Day(gymnasium.Env):
    """Every half hour the pump sees the sensor's reading, its change, the insulin on board and the last meal.

    The return is the percentage of the day that glucose is in range, and `below_70` adds up to the percentage below it.
    If the simulator gives the patient up, the rest of the day counts as the last minute did.
    """

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (4,))
    action_space = gymnasium.spaces.Discrete(len(RATES))

    def __init__(self, numbers: tuple[int, ...] = (1, 2, 3, 4, 5, 6, 7)) -> None:
        self.names = [f"{age}#{number:03}" for age in ("adolescent", "adult") for number in numbers]

    def reset(self, seed: int | None = None, options: object = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.name, seed = str(self.np_random.choice(self.names)), int(self.np_random.integers(2**31))
        patient = T1DPatient.withName(self.name, random_init_bg=True, seed=seed)
        meals = RandomScenario(start_time=datetime(2018, 1, 1), seed=seed)
        self.simulator = T1DSimEnv(
            patient, CGMSensor.withName("Dexcom", seed=seed), InsulinPump.withName("Insulet"), meals
        )
        self.basal = patient._params.u2ss * patient._params.BW / 6000
        self.reading, self.on_board, self.decisions = self.simulator.reset().observation.CGM, 0.0, 0
        patient._params = SimpleNamespace(**patient._params)  # most of a step's time went on looking them up in pandas
        return np.array([self.reading, 0, 0, 0], np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        glucose, eaten, before = [], 0.0, self.reading
        for _ in range(READINGS):
            result = self.simulator.step(Action(basal=RATES[action] * self.basal, bolus=0))
            glucose.append(result.info["bg"])
            self.reading, eaten = result.observation.CGM, eaten + result.info["meal"]
        self.on_board, self.decisions = _INSULIN_DECAY * self.on_board + RATES[action] - 1, self.decisions + 1
        if result.done:
            glucose += glucose[-1:] * READINGS * (DECISIONS - self.decisions)
        levels, percent = np.array(glucose), 100 / (DECISIONS * READINGS)
        info = {"below_70": percent * (levels < LOW).sum(), "patient": self.name}
        in_range = percent * ((levels >= LOW) & (levels <= HIGH)).sum()
        obs = np.array([self.reading, self.reading - before, self.on_board, eaten], np.float32)
        return obs, in_range, bool(result.done) or self.decisions == DECISIONS, False, info
