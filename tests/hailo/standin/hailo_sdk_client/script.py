"""Model scripts: each command's syntax, keywords and layer names are checked."""

import ast
import json
import re
from pathlib import Path

from hailo_sdk_client.exceptions import AllocatorScriptParserException, require

KEYWORDS = {
    "normalization": set(),
    "change_output_activation": set(),
    "model_optimization_flavor": {"optimization_level", "compression_level", "batch_size"},
    "model_optimization_config": {"batch_size", "calibset_size"},
    "post_quantization_optimization": {"policy", "dataset_size", "batch_size", "epochs", "learning_rate"},
    "quantization_param": {"precision_mode"},
    "nms_postprocess": {"meta_arch", "engine"},
    "input_conversion": set(),
    "set_seed": {"seed"},
    "allocator_param": {"automatic_ddr", "timeout", "width_splitter_defuse"},
    "performance_param": {"compiler_optimization_level"},
}
COMMON_NMS_KEYS = {"nms_scores_th", "nms_iou_th", "image_dims", "max_proposals_per_class", "classes", "bbox_decoders"}
NMS_KEYS = {
    "yolov5": ({"background_removal"}, {"w", "h", "encoded_layer"}),
    "yolov8": ({"background_removal", "regression_length"}, {"reg_layer", "cls_layer"}),
    "yolox": ({"number_of_detection_heads"}, {"reg_layer", "objectness_layer", "cls_layer"}),
}


def _check(condition, message):
    require(condition, message, AllocatorScriptParserException)


def read_script(text, folder, network):
    """The settings that the script gives. Files that it names lie in `folder`."""

    def layer(name):
        scoped = name if "/" in name else f"{network['name']}/{name}"
        _check(scoped in network["layers"], f"Given layer name {name} doesn't exist in the HN")
        return scoped

    settings = {}
    for line in filter(None, (line.partition("#")[0].strip() for line in text.split("\n"))):
        target, command, arguments, keywords = _parse(line)
        _check(command in KEYWORDS and keywords.keys() <= KEYWORDS[command], f"Parsing failed at: {line}")
        _check(bool(target) == (command in ("normalization", "input_conversion")), f"Parsing failed at: {line}")
        if command == "normalization":
            _check(f"{network['name']}/{target}" not in network["layers"], f"Layer name {target} exists in the model")
            mean, std, *where = arguments
            _check(where or len(network["inputs"]) == 1, "one normalization is given for several inputs")
            name = layer(where[0]) if where else network["inputs"][0]["name"]
            _check(name not in settings.setdefault("normalization", {}), f"{name} is normalized twice")
            settings["normalization"][name] = [mean, std]
        elif command == "input_conversion":
            _check(arguments == ["tf_rgbx_to_hailo_rgb"], "the stand-in emulates no conversion")
        elif command == "change_output_activation":
            _check(arguments[-1] == "sigmoid", f"Parsing failed at: {line}")
            names = [layer(name) for name in arguments[:-1]] or [output["name"] for output in network["outputs"]]
            settings.setdefault("sigmoid", []).extend(names)
        elif command == "quantization_param":
            names = arguments[0] if isinstance(arguments[0], list) else arguments[:1]
            settings.setdefault("wide", []).extend(layer(name) for name in names)
        elif command == "nms_postprocess":
            settings["nms"] = _nms(folder / arguments[0], keywords, layer)
        elif command == "post_quantization_optimization":
            _check(arguments in (["finetune"], ["adaround"]) and "policy" in keywords, f"Parsing failed at: {line}")
            settings[arguments[0]] = keywords
        else:
            _check(arguments == ["calibration"] * (command == "model_optimization_config"), f"Parsing failed: {line}")
            settings |= keywords
    _check(settings.get("optimization_level", 0) in range(5), "optimization_level is out of range")
    _check(settings.get("compression_level", 0) in range(6), "compression_level is out of range")
    _check(settings.get("compiler_optimization_level", 0) in (0, 1, 2, "max"), "unknown compiler_optimization_level")
    return settings


def _parse(line):
    found = re.fullmatch(r"(?:(\w+) *= *)?(\w+\(.*\))", line)
    _check(found and not re.search(r"\b\d[\d.]*e[-+]?\d", line), f"Parsing failed at: {line}")
    try:
        call = ast.parse(found[2], mode="eval").body
    except SyntaxError:
        raise AllocatorScriptParserException(f"Parsing failed at: {line}") from None
    keywords = {keyword.arg: _value(keyword.value) for keyword in call.keywords}
    return found[1], call.func.id, [_value(argument) for argument in call.args], keywords


def _value(node):
    if isinstance(node, ast.List):
        return [_value(item) for item in node.elts]
    if isinstance(node, ast.Name | ast.BinOp):
        return ast.unparse(node).replace(" ", "")
    return ast.literal_eval(node)


def _nms(path: Path, keywords, layer):
    _check(path.is_file(), f"Post-process config file isn't found in {path}")
    _check(keywords.get("engine") == "cpu" and keywords.get("meta_arch") in NMS_KEYS, f"unsupported: {keywords}")
    config = json.loads(path.read_text())
    own_keys, decoder_keys = NMS_KEYS[keywords["meta_arch"]]
    _check(config.keys() == COMMON_NMS_KEYS | own_keys, f"wrong keys in {path.name}: {sorted(config)}")
    for decoder in config["bbox_decoders"]:
        _check(decoder.keys() == {"name", "stride"} | decoder_keys, f"wrong keys in a decoder: {sorted(decoder)}")
        sizes = decoder.get("w", []) + decoder.get("h", [])
        _check(all(type(size) is int and size > 0 for size in sizes), f"anchors are unsigned integers, not {sizes}")
        decoder |= {key: layer(name) for key, name in decoder.items() if key.endswith("_layer")}
    return config | {"meta_arch": keywords["meta_arch"]}
