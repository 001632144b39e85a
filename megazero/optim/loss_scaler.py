"""The loss scale of fp16 training."""

from megazero.config.optimization import LossScaleConfig


class LossScaler:
    """Lives on the host: the step's one device read tells it of an overflow."""

    def __init__(self, config: LossScaleConfig | None) -> None:
        self._config = config or LossScaleConfig(initial=1.0, dynamic=False)
        self.scale = self._config.initial
        self.good_steps = 0
        self.hysteresis = self._config.hysteresis

    @property
    def dynamic(self) -> bool:
        return self._config.dynamic

    @property
    def can_fall(self) -> bool:
        return self._config.dynamic and self.scale > self._config.minimum

    def update(self, overflowed: bool) -> None:
        config = self._config
        if not config.dynamic:
            return
        if overflowed:
            self.good_steps = 0
            self.hysteresis -= 1
            if self.hysteresis <= 0:
                self.scale = max(self.scale / 2, config.minimum)
            return
        self.good_steps += 1
        if config.consecutive_hysteresis or self.good_steps >= config.window:
            self.hysteresis = config.hysteresis
        if self.good_steps >= config.window:
            self.good_steps = 0
            self.scale *= 2
