// Times a model in ONNX Runtime, for native.py.
//
// usage: native MODEL (LIBRARY | -) THREADS (FILE DTYPE RANK LENGTH...)...
//
// The inputs come in the model's order, and may go round several times, for runs that take them in turns. For each
// line of standard input it runs the model and prints the seconds. A line that is not empty names a folder, which gets
// each output as a file of raw values.
#include <onnxruntime_cxx_api.h>

#include <chrono>
#include <fstream>
#include <iostream>

int main(int argc, char **argv) {
    Ort::Env environment;
    Ort::SessionOptions options;
    options.SetIntraOpNumThreads(std::stoi(argv[3]));
    if (argv[2] != std::string("-")) options.RegisterCustomOpsLibrary(argv[2]);
    Ort::Session session(environment, argv[1], options);

    Ort::AllocatorWithDefaultOptions allocator;
    std::vector<Ort::Value> inputs;
    for (int at = 4; at < argc;) {
        std::ifstream file(argv[at++], std::ios::binary);
        auto type = ONNXTensorElementDataType(std::stoi(argv[at++]));
        std::vector<int64_t> shape(std::stoi(argv[at++]));
        for (int64_t &length : shape) length = std::stoll(argv[at++]);
        inputs.push_back(Ort::Value::CreateTensor(allocator, shape.data(), shape.size(), type));
        file.read(inputs.back().GetTensorMutableData<char>(), inputs.back().GetTensorSizeInBytes());
    }
    auto input_names = session.GetInputNames(), output_names = session.GetOutputNames();
    std::vector<const char *> fed, wanted;
    for (auto &name : input_names) fed.push_back(name.c_str());
    for (auto &name : output_names) wanted.push_back(name.c_str());

    std::string folder;
    for (size_t first = 0; std::getline(std::cin, folder); first = (first + fed.size()) % inputs.size()) {
        auto start = std::chrono::steady_clock::now();
        auto outputs = session.Run(Ort::RunOptions(), fed.data(), &inputs[first], fed.size(), wanted.data(), wanted.size());
        std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
        for (size_t i = 0; i < outputs.size() && !folder.empty(); i++) {
            std::ofstream file(folder + "/" + std::to_string(i), std::ios::binary);
            file.write(outputs[i].GetTensorData<char>(), outputs[i].GetTensorSizeInBytes());
        }
        std::cout << taken.count() << std::endl;
    }
}
