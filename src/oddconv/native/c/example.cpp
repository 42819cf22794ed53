// Runs the model once. With ONNX Runtime 1.19 or newer unpacked at $ORT, build and start it in this folder:
//
//     c++ -std=c++17 example.cpp -o example -I"$ORT/include" -L"$ORT/lib" -Wl,-rpath,"$ORT/lib" -lonnxruntime
//     ./example [FILE...]
//
// Each FILE holds the raw values of one input, as NumPy's `tofile` writes them. An input without a file is all zeros.
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iostream>

// `item` is an element's size in bytes. The file's size gives the length of `free_axis`, unless that is -1.
static Ort::Value tensor(const char *file, ONNXTensorElementDataType type, size_t item, std::vector<int64_t> shape,
                         int free_axis) {
    auto bytes = [&] {
        size_t product = item;
        for (int64_t length : shape) product *= length;
        return product;
    };
    if (file && free_axis >= 0) {
        shape[free_axis] = 1;
        shape[free_axis] = std::filesystem::file_size(file) / std::max(bytes(), item);
    }
    if (file && std::filesystem::file_size(file) != bytes()) {
        throw std::runtime_error(std::string(file) + " does not fit the shape that example.cpp gives it");
    }
    Ort::AllocatorWithDefaultOptions allocator;
    Ort::Value value = Ort::Value::CreateTensor(allocator, shape.data(), shape.size(), type);
    char *data = value.GetTensorMutableData<char>();
    std::fill_n(data, bytes(), 0);
    if (file && !std::ifstream(file, std::ios::binary).read(data, bytes())) {
        throw std::runtime_error(std::string(file) + " cannot be read");
    }
    return value;
}

int main(int argc, char **argv) try {
    Ort::Env environment;
    Ort::SessionOptions options;
    options.RegisterCustomOpsLibrary("./liboddconv.so");
    Ort::Session session(environment, "model.onnx", options);

    auto file = [&](int input) { return input + 1 < argc ? argv[input + 1] : nullptr; };
    std::vector<const char *> names = {${names}};
    std::vector<Ort::Value> inputs;
${inputs}

    Ort::IoBinding binding(session);
    for (size_t i = 0; i < inputs.size(); i++) binding.BindInput(names[i], inputs[i]);
    Ort::AllocatorWithDefaultOptions allocator;
    for (size_t i = 0; i < session.GetOutputCount(); i++) {
        binding.BindOutput(session.GetOutputNameAllocated(i, allocator).get(), allocator.GetInfo());
    }
    session.Run(Ort::RunOptions(), binding);

    std::vector<Ort::Value> outputs = binding.GetOutputValues();
    for (size_t i = 0; i < outputs.size(); i++) {
        std::cout << binding.GetOutputNames()[i] << ":";
        if (outputs[i].IsTensor()) {
            auto info = outputs[i].GetTensorTypeAndShapeInfo();
            for (int64_t length : info.GetShape()) std::cout << " " << length;
            if (info.GetElementType() == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT && info.GetElementCount()) {
                std::cout << ", starting with " << outputs[i].GetTensorData<float>()[0];
            }
        }
        std::cout << "\n";
    }
} catch (const std::exception &error) {
    std::cerr << error.what() << "\n";
    return 1;
}
