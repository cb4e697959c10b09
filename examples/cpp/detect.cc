// Runs an exported `quantize` target that has `nms` and `input: image`, and prints what run.py prints.
//
//   g++ -std=c++17 -O2 detect.cc -lonnxruntime -o detect
//   ./detect EXPORT photo.jpg
//
// It needs ONNX Runtime, nlohmann/json and stb_image. Unlike run.py, it ignores a photo's EXIF orientation.
#include <algorithm>
#include <cmath>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <onnxruntime_cxx_api.h>
#define STB_IMAGE_IMPLEMENTATION
#include <stb/stb_image.h>

using nlohmann::json;

// One axis of the photo, and where it lies on the model's input.
struct Axis {
  int old_side, new_side, offset;

  // The two pixels that the input's pixel lies between, and how far it is towards the second.
  std::tuple<int, int, double> sources(int pixel) const {
    double place = std::clamp((pixel + 0.5) * old_side / new_side - 0.5, 0.0, old_side - 1.0);
    return {int(place), std::min(int(place) + 1, old_side - 1), place - int(place)};
  }

  double on_photo(double place) const {
    return std::clamp((place - offset) * old_side / new_side, 0.0, double(old_side));
  }
};

int main(int count, char** arguments) try {
  if (count != 3) throw std::runtime_error("usage: detect EXPORT IMAGE");
  const std::string folder = arguments[1];
  const json manifest = json::parse(std::ifstream(folder + "/manifest.json"));
  const json &settings = manifest["preprocess"]["settings"], &port = manifest["parts"][0]["inputs"][0];
  if (manifest["verdict"]["passed"] == false && manifest["verdict"]["forced"] == false)
    throw std::runtime_error("this export failed its verdict");
  if (manifest["decoding"]["in_artifact"] == false || port["pixels"] == false)
    throw std::runtime_error("build the target with `nms` and `input: image`");
  if (settings["resize"] == "crop" || settings["interpolation"] != "linear")
    throw std::runtime_error("this example only stretches or letterboxes, with linear interpolation");

  int photo_width, photo_height;
  const std::unique_ptr<uint8_t[], void (*)(void*)> photo(
      stbi_load(arguments[2], &photo_width, &photo_height, nullptr, 3), stbi_image_free);
  if (!photo) throw std::runtime_error(std::string("cannot read the image: ") + stbi_failure_reason());

  const std::vector<int64_t> shape = port["shape"];
  const int height = shape[1], width = shape[2];
  const double scale = std::min(double(width) / photo_width, double(height) / photo_height);
  auto fitted = [&](int old_side, int side) {
    int new_side = settings["resize"] == "stretch" ? side : std::max(1, int(std::nearbyint(old_side * scale)));
    return Axis{old_side, new_side, settings["align"] == "center" ? (side - new_side) / 2 : 0};
  };
  const Axis across = fitted(photo_width, width), down = fitted(photo_height, height);

  std::vector<uint8_t> pixels(height * width * 3, settings["pad"].get<int>());
  for (int y = 0; y < down.new_side; ++y) {
    const auto [top, bottom, lower] = down.sources(y);
    for (int x = 0; x < across.new_side; ++x) {
      const auto [left, right, further] = across.sources(x);
      for (int channel = 0; channel < 3; ++channel) {
        auto along = [&, left = left, right = right, further = further](size_t row) {
          const uint8_t* line = &photo[row * photo_width * 3 + channel];
          return line[left * 3] * (1 - further) + line[right * 3] * further;
        };
        const int place = ((y + down.offset) * width + x + across.offset) * 3 + channel;
        pixels[place] = std::lround(along(top) * (1 - lower) + along(bottom) * lower);
      }
    }
  }

  Ort::Env environment(ORT_LOGGING_LEVEL_ERROR);
  environment.DisableTelemetryEvents();
  Ort::Session session(environment, (folder + "/model.onnx").c_str(), Ort::SessionOptions());
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  const auto input = Ort::Value::CreateTensor(memory, pixels.data(), pixels.size(), shape.data(), shape.size());
  const std::string name = port["name"];
  const char *input_name = name.c_str(), *output_name = "detections";
  const auto outputs = session.Run(Ort::RunOptions(), &input_name, &input, 1, &output_name, 1);

  json detections = json::array();
  const float* row = outputs[0].GetTensorData<float>();
  for (const float* end = row + outputs[0].GetTensorTypeAndShapeInfo().GetElementCount(); row < end && row[4] > 0; row += 6) {
    const double box[] = {across.on_photo(row[0]), down.on_photo(row[1]), across.on_photo(row[2]), down.on_photo(row[3])};
    const size_t label = row[5];
    const json known = label < manifest["classes"].size() ? manifest["classes"][label] : json("class " + std::to_string(label));
    if (box[2] > box[0] && box[3] > box[1])
      detections.push_back({{"box", box}, {"score", row[4]}, {"class", label}, {"name", known}});
  }
  std::cout << json{{"detections", detections}} << "\n";
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << "\n";
  return 1;
}
