"""A variant's way through the DFC: parse, optimize, emulate, score and compile."""

from __future__ import annotations

import json
from typing import Any

from autotune.alls import nms, settings
from autotune.alls.commands import essence
from autotune.compilers.dfc.hef_check import check_hef, outer_size
from autotune.diagnosis.explanation import LOW_SNR_DB
from autotune.recipe import knobs
from autotune.recipe.script import names_layers, write_script
from autotune.stages.chain import Chain, Inputs, StageFailed, note_recipe, note_score
from autotune.stages.stage import Outcome, Stage
from autotune.study.goal import accuracy_misses
from autotune.study.trial import Failure, TrialResult


class DfcBuild:
    def __init__(self, chain: Chain, record: TrialResult, failed_emulations: dict[str, Failure]) -> None:
        """Parses, since the script cannot be written before its layers' names are known."""
        self._chain, self._spec, self._record = chain, chain.spec, record
        self._failed_emulations = failed_emulations
        self._compiler = (self._spec.compiler_version, self._spec.arch)
        home = self._home_layers()
        self._parsed = self._parse(*record.graph)
        self._layers: dict[str, Any] = self._parsed.reply["layers"]
        self._recipe = write_script(self._spec, record, self._layers, home)
        note_recipe(record, self._recipe)

    def run(self) -> None:
        record = self._record
        optimized = self._optimize()
        self._score(optimized)
        native = record.params[knobs.RESOLUTION] == self._spec.native
        misses = accuracy_misses(self._spec.goal, record.agreement, record.snr_db, native=native)
        if misses and record.skip_compile_if_inaccurate and record.agreement is not None:
            summary = f"Not compiled: {' and '.join(misses)}, at the best level that the budget allows."
            raise StageFailed(Failure(stage="score", kind="below_floor", summary=summary))
        self._compile(optimized)

    def _parse(self, resolution: str, cut: str) -> Outcome:
        spec, model = self._spec, self._chain.model(resolution)
        request = {
            "model": next(iter(model)),
            "arch": spec.arch,
            "net_name": spec.net_name,
            "start_nodes": spec.start_nodes,
            "end_nodes": spec.cuts[cut],
        }
        return self._chain.run(Stage("parse", request, model, identity=self._compiler))

    def _home_layers(self) -> dict[str, Any] | None:
        if self._record.graph == self._spec.base_graph or not names_layers(self._spec, self._record.params):
            return None
        try:
            return dict(self._parse(*self._spec.base_graph).reply["layers"])
        except StageFailed:
            self._record.notes.append("Layer names are used as written: the first cut does not parse.")
            return None

    def _script_files(self, script: str) -> dict[str, str]:
        config = self._recipe.nms_config
        return {"model.alls": script} | ({nms.FILE_NAME: json.dumps(config, indent=2)} if config else {})

    def _feeding(self, part: str) -> tuple[Inputs, dict[str, Any]]:
        """Several inputs are keyed by the DFC's own layer names."""
        data, files = self._chain.data(self._record.params[knobs.RESOLUTION]), {}
        names = sorted(name for name, layer in self._layers.items() if layer["type"] == "input_layer")
        for index, tensor in enumerate(self._spec.chip_inputs):
            in_order = names[index] if index < len(names) else f"input_layer{index + 1}"
            layer = next((name for name in names if tensor in self._layers[name]["nodes"]), in_order)
            files[f"{self._spec.net_name}/{layer}"] = f"{part}.{index}.npy"
        request = {"data": files, "outer_size": outer_size(self._recipe.script)}
        return {name: data.file(name) for name in files.values()}, request

    def _optimize(self) -> Outcome:
        record, recipe = self._record, self._recipe
        inputs, request = self._feeding("calibration")
        inputs["parsed.har"] = self._parsed.file("parsed.har")
        heads = self._parsed.reply["outputs"] if recipe.has_nms else []
        if heads and settings.noise_analysis_policy(recipe.script) == "disabled":
            record.notes.append(
                "SNR is unknown: behind NMS it needs the noise analysis, which is switched off."
            )
            heads = []
        request["snr_layers"] = [f"{self._spec.net_name}/{layer}" for layer in heads]
        identity = (*self._compiler, essence(recipe.script, "optimize"), recipe.nms_config)
        texts = self._script_files(recipe.for_optimizing().text)
        optimized = self._chain.run(Stage("optimize", request, inputs, texts, identity))
        reply, asked = optimized.reply, int(record.params[knobs.LEVEL])
        record.share_4bit = reply["share_4bit"]
        record.applied_level = reply["log"].get("optimization_level", asked)
        if record.applied_level != asked:
            record.notes.append(f"The DFC ran optimization level {record.applied_level}, not {asked}.")
        record.notes += [*reply["notes"], *reply["log"].get("warnings", [])]
        return optimized

    def _emulate(self, optimized: Outcome) -> Outcome:
        """A failure is remembered for this sitting, or every compile variant would wait for it again."""
        inputs, request = self._feeding("held_out")
        inputs["optimized.har"] = optimized.file("optimized.har")
        stage = Stage("emulate", request, inputs, identity=self._compiler)
        if stage.key in self._failed_emulations:
            raise StageFailed(self._failed_emulations[stage.key])
        try:
            return self._chain.run(stage)
        except StageFailed as failed:
            self._failed_emulations[stage.key] = failed.failure
            raise

    def _score(self, optimized: Outcome) -> None:
        record = self._record
        try:
            emulated = self._emulate(optimized)
            arrays = {name: emulated.file(name) for name in emulated.files}
            request = {"outputs": emulated.reply["outputs"], "nms": self._recipe.has_nms}
            note_score(
                record, self._chain.scoring_stage("score", record, arrays, **request).reply, "emulator"
            )
        except StageFailed as failed:
            record.notes.append(f"Agreement is unknown, because emulation failed: {failed.failure.summary}")
        analyses = {"log": optimized.reply["log"].get("snr_db"), "statistics": optimized.reply["snr_db"]}
        for source, figures in analyses.items():
            if figures and not record.snr_by_output:
                record.snr_by_output, record.snr_source = figures, f"noise analysis ({source})"
        if record.snr_db is not None:
            record.weakest_layer = self._layer_behind(
                min(record.snr_by_output, key=record.snr_by_output.__getitem__)
            )
            if record.snr_db < LOW_SNR_DB:
                record.notes.append(
                    f"An output's SNR is under {LOW_SNR_DB:g} dB, the least that Hailo advises."
                )

    def _layer_behind(self, output: str) -> str | None:
        """An output is named by its ONNX node, by its layer, or by the output layer that follows."""
        name = output.rpartition("/")[2]
        if self._layers.get(name, {}).get("type") == "output_layer":
            return str(self._layers[name]["inputs"][0])
        for layer in self._parsed.reply["outputs"]:
            if layer == name or output in self._layers.get(layer, {}).get("nodes", ()):
                return str(layer)
        return None

    def _compile(self, optimized: Outcome) -> None:
        record, script = self._record, self._recipe.script
        identity = (*self._compiler, essence(script, "optimize", "compile", "placement"))
        inputs = {"optimized.har": optimized.file("optimized.har")}
        compiled = self._chain.run(Stage("compile", {}, inputs, self._script_files(script.text), identity))
        log, profile = compiled.reply["log"], compiled.reply
        record.notes += [*profile["notes"], *log.get("warnings", [])]
        record.contexts = log.get("contexts") or (profile.get("contexts") and int(profile["contexts"]))
        profiled = profile.get("fps") if record.contexts == 1 else None
        record.estimated_fps = log.get("estimated_fps") or profiled
        hef = compiled.file("model.hef").path
        if failure := check_hef(self._chain.files / hef, self._spec, record, script):
            raise StageFailed(failure)
        record.hef = hef
