"""Applies a script's model modifications to the HN, and notes what emulation must do for them."""

import copy

from . import _host, _network, _nms, _script
from .sdk_backend.sdk_backend_exceptions import AllocatorScriptParserException

_CONVERSIONS = {"bgr_to_rgb", "yuv_to_rgb", "nv12_to_hailo_yuv", "yuy2_to_hailo_yuv", "tf_rgbx_to_hailo_rgb"}
_CONVERSIONS |= {"nv12_to_rgb", "yuy2_to_rgb"}
# The shape of a packed input, from the height and width of its picture.
_PACKED = {
    "nv12": lambda height, width: [height // 2, width, 3],
    "yuy2": lambda height, width: [height, width, 2],
    "tf_rgbx": lambda height, width: [height, width, 4],
}


def apply(model, statements):
    """Return the new HN and the plan: steps for each input, steps for each output, and the NMS."""
    native = model.native_hn
    hn = copy.deepcopy(native)
    plan = {
        "before": {name: [] for name in _network.of_type(hn, "input_layer")},
        "after": {name: [] for name in _network.heads(hn)},
        "nms": None,
    }
    for statement in (x for x in statements if _script.stage(x) == "M"):
        names = [_network.scoped(hn, name) for name in statement.names]
        clashes = [name for name in names if name in hn["layers"]]
        if clashes:
            raise AllocatorScriptParserException(
                f"Given layer names {clashes} exist in the model. Please use different names"
            )
        if statement.command in ("normalization", "input_conversion", "resize"):
            _change_input(hn, plan, statement, names)
        elif statement.command == "change_output_activation":
            *chosen, activation = statement.args
            for layer in _network.select(hn, chosen) or list(plan["after"]):
                _activate(hn, plan, layer, activation)
        elif statement.command == "logits_layer":
            layer, kind = _network.find(hn, statement.args[0]), statement.args[1]
            _require(layer in plan["after"], f"The layer {layer} is not an output of the model")
            _require(kind in ("softmax", "argmax"), f"Unsupported logits layer {kind}")
            _network.insert_after(hn, layer, kind, names[0])
            plan["after"][layer].append(kind)
        elif statement.command == "nms_postprocess":
            _require(plan["nms"] is None, "The model already has a post-process")
            plan["nms"] = _nms.configure(native, statement, _script.nms_file(statement, model.script_folder))
    if plan["nms"]:
        _attach_nms(hn, plan)
    return hn, plan


def _change_input(hn, plan, statement, names):
    if statement.command == "normalization":
        means, deviations, *chosen = statement.args
        step = ["normalization", means, deviations]
    elif statement.command == "input_conversion":
        *chosen, kind = statement.args
        _require(kind in _CONVERSIONS, f"Unsupported input conversion {kind}")
        wanted = 2 if kind in ("nv12_to_rgb", "yuy2_to_rgb") else 1
        _require(len(names) >= wanted, f"{kind} adds {wanted} layers, so it needs {wanted} names")
        step = [kind]
    else:
        chosen, step = statement.args, ["resize"]
    layers = _network.select(hn, chosen) or list(plan["before"])
    _require(len(names) >= len(layers), f"Got {len(names)} layer names for {len(layers)} input layers")
    for layer, name in zip(layers, names):
        if layer not in plan["before"]:
            raise NotImplementedError(f"The stand-in applies {statement.command} to input layers only")
        shape = _network.shape_of(hn, layer)
        _network.insert_after(hn, layer, statement.command, name)
        if step[0] == "normalization":
            fits = all(isinstance(x, list) and len(x) in (1, shape[-1]) for x in step[1:])
            _require(fits, f"The mean and std of {name} must have {shape[-1]} values")
        if step[0] == "resize":
            step = ["resize", *shape[1:3]]
            outer = [-1, *statement.options["resize_shapes"], shape[3]]
            hn["layers"][layer].update(input_shapes=[outer], output_shapes=[outer])
        if packing := _PACKED.get(step[0].partition("_to_")[0]):
            if statement.options.get("emulator_support") != "True":
                raise NotImplementedError(f"The stand-in takes {step[0]} only with emulator_support=True")
            packed = [-1, *packing(*shape[1:3])]
            hn["layers"][layer].update(input_shapes=[packed], output_shapes=[packed])
        plan["before"][layer].insert(0, step)  # the last line written runs first


def _activate(hn, plan, layer, activation):
    _require(activation in ("sigmoid", "linear", "relu"), f"Unsupported activation {activation}")
    _require(layer in plan["after"], f"The layer {layer} is not an output of the model")
    params = hn["layers"][layer]["params"]
    if params.get("activation") != activation:
        # The graph has already applied a fused sigmoid, so replacing it means undoing it.
        fused = params.get("activation") == "sigmoid" and not plan["after"][layer]
        plan["after"][layer] = ["logit", activation] if fused else [activation]
        params["activation"] = activation
        _host.log(f"The activation function of layer {layer} was replaced by a {activation.title()}")


def _attach_nms(hn, plan):
    config = plan["nms"]
    for decoder in config["bbox_decoders"]:
        for key in {"cls_layer", "encoded_layer"} & set(decoder):
            _activate(hn, plan, decoder[key], "sigmoid")
    for name in _network.of_type(hn, "output_layer"):
        hn["layers"][hn["layers"].pop(name)["input"][0]]["output"].remove(name)
    heads = _network.heads(hn)
    hn["net_params"]["output_layers_order"] = []
    shape = [-1, config["classes"], 5, config["max_proposals_per_class"]]
    name = f"{hn['name']}/{config['meta_arch']}_nms_postprocess"
    _network.add_output(hn, _network.add_layer(hn, "postprocess", heads, shape, name=name))


def _require(condition, message):
    if not condition:
        raise AllocatorScriptParserException(message)
