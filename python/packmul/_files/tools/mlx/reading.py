"""Finding the packed weights in a checkpoint of mlx-lm's."""

from collections.abc import Iterator, Mapping
from typing import Any

from packmul import _core
from packmul._files.architecture import Architecture
from packmul._files.reader import Contents, Entry, Settings, UnrecordedReader, present, stems
from packmul._files.stores import Store
from packmul._files.tools.mlx import restoring
from packmul._files.tools.mlx.config import language_model_of, lost_its_towers, type_in_mlx
from packmul._files.tools.mlx.models import MODES

_PARTS = ("weight", "scales", "biases", "global_scale")


class MlxReader(UnrecordedReader):
    method = layout = "mlx"
    title = "MLX"

    @classmethod
    def recognizes(cls, settings: Settings) -> bool:
        return super().recognizes(settings) if "quant_method" in settings else "bits" in settings

    def entries(self, store: Store) -> Iterator[Entry]:
        for module in stems(store, ".scales", ".biases"):
            keys = present(store, {part: f"{module}.{part}" for part in _PARTS})
            yield Entry(f"{module}.weight", keys, self._options(module))

    def restored(self, contents: Contents, has_model: bool) -> Contents:
        weights, architecture = contents.weights, contents.architecture
        kind = architecture.model_type
        obstacle = restoring.obstacle(type_in_mlx(architecture.config), weights, has_model)
        left_out = {}
        if restoring.has_only_language_model(kind, weights):
            if has_model:
                obstacle = (
                    f"this MLX checkpoint of {kind} has no vision tower that Transformers can run; "
                    "`packmul convert --layout packmul` makes a model of its language model"
                )
            towers = [w for w in weights if not restoring.in_language_model(w.name)]
            left_out = {w.name: "only MLX's language model is read" for w in towers}
            weights = [weight for weight in weights if weight.name not in left_out]
            architecture = Architecture(language_model_of(architecture.config))
        if obstacle and has_model:
            raise ValueError(obstacle)
        return Contents(restoring.restored(weights, architecture), architecture, obstacle, left_out)

    @staticmethod
    def own_config(config: Mapping[str, Any]) -> Mapping[str, Any] | None:
        return language_model_of(config) if lost_its_towers(config) else None

    @staticmethod
    def renamings(model_type: str) -> Mapping[str, str]:
        return dict(restoring.renamings(model_type))

    def _options(self, module: str) -> dict[str, Any]:
        own = self.settings.get(module, True)
        if own is False:
            raise ValueError(f"config.json says that {module} is float, but it has scales")
        # What a module's own settings leave out takes MLX's default, not the top-level value.
        own = own if isinstance(own, dict) else self.settings
        mode = str(own.get("mode") or "affine")
        if mode != "affine" and mode not in MODES:
            raise ValueError(f"config.json: {module} has the MLX mode {mode!r}, which is not read")
        format = MODES.get(mode, f"affine{self.whole_number('bits', 4, own)}")
        usual = _core.find_format(format).default_group_size
        return {"format": format, "group_size": self.whole_number("group_size", usual, own)}
