// Loads a SavedModel with TensorFlow's C++ loader, as TF Serving does, and runs requests in a process without Python.
//
//   run_saved_model VERSION_DIRECTORY [OPERATION_LIBRARY] < requests > responses
//
// Integers are int64. A string is its size, then its bytes. A tensor is its dtype, rank, dimensions and contents.
// The output starts with the OpList of the linked operations. A request is an input count, then each input's node name,
// output index and tensor; then an output count, then each output's node name and index. A response is those tensors.
#include <dlfcn.h>

#include <cstring>
#include <iostream>
#include <string>
#include <vector>

#include "tensorflow/c/c_api.h"

static TF_Status* status = TF_NewStatus();

static void CheckCondition(bool condition, const std::string& message) {
  if (condition) return;
  std::cerr << message << "\n";
  std::exit(1);
}

static void CheckStatus() { CheckCondition(TF_GetCode(status) == TF_OK, TF_Message(status)); }

static int64_t ReadInteger() {
  int64_t value = 0;
  std::cin.read(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

static std::string ReadString() {
  std::string bytes(ReadInteger(), 0);
  std::cin.read(bytes.data(), bytes.size());
  return bytes;
}

static void WriteInteger(int64_t value) { std::cout.write(reinterpret_cast<char*>(&value), sizeof value); }

static void WriteString(const void* bytes, size_t size) {
  WriteInteger(size);
  std::cout.write(static_cast<const char*>(bytes), size);
}

static TF_Output ReadNodeOutput(TF_Graph* graph) {
  std::string name = ReadString();
  TF_Operation* node = TF_GraphOperationByName(graph, name.c_str());
  CheckCondition(node, "The graph has no node named " + name);
  return {node, static_cast<int>(ReadInteger())};
}

static TF_Tensor* ReadTensor() {
  auto dtype = static_cast<TF_DataType>(ReadInteger());
  std::vector<int64_t> dimensions(ReadInteger());
  int64_t element_count = 1;
  for (int64_t& dimension : dimensions) {
    dimension = ReadInteger();
    element_count *= dimension;
  }
  size_t element_size = dtype == TF_STRING ? sizeof(TF_TString) : TF_DataTypeSize(dtype);
  TF_Tensor* tensor = TF_AllocateTensor(dtype, dimensions.data(), dimensions.size(), element_count * element_size);
  if (dtype != TF_STRING) {
    std::memcpy(TF_TensorData(tensor), ReadString().data(), element_count * element_size);
    return tensor;
  }
  auto* strings = static_cast<TF_TString*>(TF_TensorData(tensor));
  for (int64_t i = 0; i < element_count; ++i) {
    std::string bytes = ReadString();
    TF_StringInit(strings + i);
    TF_StringCopy(strings + i, bytes.data(), bytes.size());
  }
  return tensor;
}

static void WriteTensor(TF_Tensor* tensor) {
  WriteInteger(TF_TensorType(tensor));
  WriteInteger(TF_NumDims(tensor));
  for (int axis = 0; axis < TF_NumDims(tensor); ++axis) WriteInteger(TF_Dim(tensor, axis));
  if (TF_TensorType(tensor) != TF_STRING) return WriteString(TF_TensorData(tensor), TF_TensorByteSize(tensor));
  auto* strings = static_cast<TF_TString*>(TF_TensorData(tensor));
  for (int64_t i = 0; i < TF_TensorElementCount(tensor); ++i) {
    WriteString(TF_StringGetDataPointer(strings + i), TF_StringGetSize(strings + i));
  }
}

int main(int argc, char** argv) {
  if (argc > 2) {
    TF_LoadLibrary(argv[2], status);
    CheckStatus();
  }
  TF_Buffer* operations = TF_GetAllOpList();
  WriteString(operations->data, operations->length);

  const char* tag = "serve";
  TF_Graph* graph = TF_NewGraph();
  TF_Session* session =
      TF_LoadSessionFromSavedModel(TF_NewSessionOptions(), nullptr, argv[1], &tag, 1, graph, nullptr, status);
  CheckStatus();
  while (int64_t input_count = ReadInteger()) {
    std::vector<TF_Output> inputs;
    std::vector<TF_Tensor*> input_tensors;
    while (input_count--) {
      inputs.push_back(ReadNodeOutput(graph));
      input_tensors.push_back(ReadTensor());
    }
    std::vector<TF_Output> outputs(ReadInteger());
    for (TF_Output& output : outputs) output = ReadNodeOutput(graph);
    std::vector<TF_Tensor*> output_tensors(outputs.size());
    TF_SessionRun(session, nullptr, inputs.data(), input_tensors.data(), inputs.size(), outputs.data(),
                  output_tensors.data(), outputs.size(), nullptr, 0, nullptr, status);
    CheckStatus();
    for (TF_Tensor* tensor : output_tensors) WriteTensor(tensor);
  }
  CheckCondition(!dlsym(RTLD_DEFAULT, "Py_Initialize"), "Python is loaded in this process");
}
