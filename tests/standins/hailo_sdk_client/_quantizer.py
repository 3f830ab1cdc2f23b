"""Chooses levels and bit widths, and from them the noise of each output."""

import itertools
import shutil
import tempfile
import zlib
from pathlib import Path

import numpy as np

from . import _host, _layer_noise, _network, _script
from ._errors import AccelerasNumerizationError, AccelerasUnsupportedError

_LARGE_MODEL = 20_000_000
# For each level: the dB it gains at 8 bits, and the dB that all weights in 4 bits cost.
_LEVELS = {-100: (-3, 20), 0: (0, 18), 1: (1.5, 15), 2: (3, 10), 3: (3.5, 8.5), 4: (4, 8)}
_METHODS = {
    "bias_correction": ("Bias Correction", (1,)),
    "adaround": ("Adaround", (3, 4)),
    "finetune": ("Quantization-Aware Fine-Tuning", (2,)),
}


def quantize(model, statements, arrays, weak, endure):
    """Write precision modes into the HN, and keep each head's SNR. `endure` suffers a step's faults."""
    hn, images = model.hn, min(map(len, arrays.values()))
    for statement in (x for x in statements if _script.stage(x) == "O"):
        for key in ("layers", "loss_layer_names"):
            _network.select(hn, statement.options.get(key, []))
        if statement.args[:1] == ["matmul_correction"] and not _network.select(
            hn, statement.options["layers"]
        ):
            raise AccelerasUnsupportedError(
                "matmul_correction found no layers"
            )  # the real behaviour is unknown
        if statement.args[:1] == ["global_avgpool_reduction"]:
            _require_tiling(hn, statement.options)
    flavor = _script.options(statements, "model_optimization_flavor")
    level = flavor["optimization_level"] if "optimization_level" in flavor else _default_level(images)
    if level == 0:
        _host.log(
            "Running model optimization with zero level of optimization is not recommended for production "
            "use and might lead to suboptimal accuracy results",
            "warning",
        )
    compression = flavor.get("compression_level", int(level > 1))
    _set_precisions(hn, statements, compression)
    wanted = _script.options(statements, "model_optimization_config", "calibration").get("calibset_size", 64)
    _host.log("Model received quantization params from the hn")
    _algorithm("Mixed Precision")
    _algorithm("Statistics Collector", f"Using dataset with {min(images, wanted)} entries for calibration")
    gain, cost = _LEVELS[_run_methods(statements, level, images, endure)]

    _refuse_precisions(hn, statements)
    snr, by_layer = {}, _layer_noise.measure(model, statements, arrays)
    for head in _network.heads(model.native_hn):
        spread = zlib.crc32(head.split("/")[-1].encode()) % 200 / 100
        snr[head] = 30 + spread + gain - cost * _network.share(hn, "w4") + 12 * _network.share(hn, "w16")
        snr[head] += 6 * is_16_bit(hn, head)
        snr[head] = _layer_noise.at_head(model, by_layer, head, snr[head])
    policy = _script.options(statements, "model_optimization_config", "checker_cfg").get("policy")
    result = {"optimization_level": level, "compression_level": compression, "analyzed": False}
    result.update(
        snr=weaken(hn, snr) if weak else snr, lines=_script.fingerprint(statements), by_layer=by_layer
    )
    result["input_ranges"] = {name: _input_range(array[0]) for name, array in arrays.items()}
    model.quantization = result
    if policy == "enabled" or (level >= 1 and policy != "disabled"):
        analyze(model, endure)
    else:
        _host.log("Layer Noise Analysis skipped")


def _input_range(sample):
    """Pixels get the whole range of a byte, and so no scaling."""
    low, high = min(float(sample.min()), 0), max(float(sample.max()), 0)
    return [0, 255] if low == 0 and 16 < high <= 255 else [low, high]


def _refuse_precisions(hn, statements):
    for line in (x for x in statements if x.command == "quantization_param"):
        mode, is_glob = line.options.get("precision_mode", ""), str(line.args[0]).startswith("{")
        for name in _network.select(hn, line.args[0]):
            layer = hn["layers"][name]
            fixed = layer["type"] in ("concat", "feature_splitter", "shortcut", "softmax")
            weightless = not is_glob and not _network.weights_of(layer)
            if ("w16" in mode and fixed) or ("w4" in mode and weightless):
                raise AccelerasUnsupportedError(
                    f"Unsupported layers for the target sage: {hn['name']}/precision_change1"
                )


def _require_tiling(hn, options):
    """The real wording is not public."""
    factors = options.get("division_factors", [1, 1])
    for name in _network.select(hn, options.get("layers", [])):
        sides = hn["layers"][name]["input_shapes"][0][1:3]
        if any(side % factor for side, factor in zip(sides, factors)):
            raise AccelerasNumerizationError(f"The factors {factors} do not divide the {sides} of {name}")


def is_16_bit(hn, layer):
    return hn["layers"][layer]["quantization_params"]["precision_mode"].startswith("a16_w16")


def weaken(hn, snr):
    last = list(snr)[-1]
    return snr if is_16_bit(hn, last) else {**snr, last: min(7.0, snr[last] / 5)}


def analyze(model, endure=lambda step: None):
    model.quantization["analyzed"] = True
    _algorithm("Layer Noise Analysis", work=lambda: endure("noise_analysis"))
    if not model.modifications["nms"]:
        _host.log(
            "Output layers signal-to-noise ratio (SNR): measures the quantization noise (higher is better)"
        )
        for name, snr in zip(_network.of_type(model.hn, "output_layer"), model.quantization["snr"].values()):
            _host.log(f"\t{name} SNR:\t{snr:.4g} dB")


class Statistics(dict):
    """Keyed by "<layer>/<statistic>"; a layer's name alone gives that layer's entries."""

    def __missing__(self, layer):
        found = {key[len(layer) + 1 :]: value for key, value in self.items() if key.startswith(layer + "/")}
        if not found:
            raise KeyError(layer)
        return found


def statistics(model):
    found = Statistics({f"{name}/stats/output_max": np.ones(1, np.float32) for name in model.hn["layers"]})
    if model.quantization["analyzed"]:
        snr = dict(model.quantization["snr"])
        if not model.modifications["nms"]:
            snr.update(zip(_network.of_type(model.hn, "output_layer"), list(snr.values())))
        for name, value in snr.items():
            for key in ("snr", "partial_snr"):
                found[f"{name}/layer_noise_analysis/{key}"] = np.array([value], np.float32)
    if model.quantization.get("advanced"):
        found.update(_one_layer_at_a_time(model))
    return found


def _one_layer_at_a_time(model):
    """With NMS there is one output layer, behind all the heads."""
    by_layer, outputs = model.quantization["by_layer"], _network.of_type(model.hn, "output_layer")
    found = {}
    for name in model.hn["layers"]:  # also those that the script added
        found[f"{name}/layer_noise_analysis/snr"] = np.float32([by_layer.get(name, 5)])
    for head, output in zip(_network.heads(model.native_hn), itertools.cycle(outputs)):
        for name in _layer_noise.leading_to(model, head):
            found[f"{name}/layer_noise_analysis/noise_results/{output}"] = np.float32([by_layer[name]])
    return found


def _default_level(images):
    reasons = ["there's less data than the recommended amount (1024)"] if images < 1024 else []
    reasons += [] if _host.has_gpu() else ["there's no available GPU"]
    if not reasons:
        _host.log("Using default optimization level of 2")
        return 2
    level = int(_host.has_gpu())
    _host.log(
        f"Reducing optimization level to {level} (the accuracy won't be optimized and compression won't be "
        f"used) because {', and '.join(reasons)}",
        "warning",
    )
    return level


def _run_methods(statements, level, images, endure):
    """Return the level that the methods which ran amount to."""
    reached = min(level, 0)
    for feature, (title, levels) in _METHODS.items():
        options = _script.options(statements, "post_quantization_optimization", feature)
        policy = options.get("policy")
        if policy != "enabled" and (policy == "disabled" or level not in levels):
            _host.log(f"{title} skipped")
            continue
        wanted = options.get("dataset_size", 1024)
        if feature == "finetune" and images < wanted:
            _host.log(f"Dataset didn't have enough data for dataset_size of {wanted}", "warning")
        _algorithm(title, work=(lambda: _correct_biases(endure)) if feature == "bias_correction" else None)
        reached = max(reached, level if level in levels else levels[0])
    return reached


def _correct_biases(endure):
    """Its cache is in the working folder, and stays there unless the step finishes."""
    cache = Path(tempfile.mkdtemp(prefix="bias_correction_cache_", dir="."))
    (cache / "activations.npz").write_bytes(bytes(1 << 16))
    endure("bias_correction")
    shutil.rmtree(cache)


def _set_precisions(hn, statements, compression):
    total = _network.parameter_count(hn)
    ratios = _script.options(statements, "model_optimization_config", "compression_params")
    ratio = ratios.get("auto_4bit_weights_ratio")
    if ratio is None:
        ratio = compression / 5
        if ratio and total < _LARGE_MODEL:
            _host.log(
                "Reducing compression ratio to 0 because the number of parameters in the network is not "
                f"large enough ({total // 10**6}M and need at least 20M). Can be enforced using "
                f"model_optimization_config(compression_params, auto_4bit_weights_ratio={ratio:.3f})",
                "warning",
            )
            ratio = 0
    modes = {}
    for statement in (x for x in statements if x.command == "quantization_param"):
        for name in _network.select(hn, statement.args[0]):
            if "precision_mode" in statement.options:
                # The width of an output layer is that of the layer that feeds it.
                feeders = hn["layers"][name]["input"] if hn["layers"][name]["type"] == "output_layer" else []
                modes.update(dict.fromkeys([name, *feeders], statement.options["precision_mode"]))
    weights = {name: _network.weights_of(layer) for name, layer in hn["layers"].items()}
    room = ratio * total
    for name in sorted(weights, key=weights.get, reverse=True):
        if name not in modes and 0 < weights[name] < 2 * room:  # only if that comes nearer to the ratio
            modes[name] = "a8_w4"
            room -= weights[name]
    default = "a16_w16" if ratios.get("auto_16bit_weights_ratio") == 1 else "a8_w8"
    for name, layer in hn["layers"].items():
        parts = modes.get(name, default).split("_")
        layer["quantization_params"] = {
            "precision_mode": "_".join([*parts, parts[0]][:3]),
            "bias_mode": "single_scale_decomposition",
            "quantization_groups": 1,
            "quantization_weight_groups": 1,
            "signed_output": False,
        }


def _algorithm(title, detail=None, work=None):
    _host.log(f"Starting {title}")
    if detail:
        _host.log(detail)
    if work:
        work()
    _host.log(f"Model Optimization Algorithm {title} is done (completion time is 00:00:00.01)")
