// A cuDNN that computes nothing. It is a library apart, so that a machine can be without it.

#include <cstddef>

extern "C" {

size_t cudnnGetVersion() { return 91203; }
size_t cudnnGetCudartVersion() { return 13000; }
const char* cudnnGetErrorString(int) { return "refused by the dry run"; }
void cudnnGetLastErrorString(char* message, size_t) { *message = 0; }

int cudnnCreate(void** handle) {
  *handle = new char;
  return 0;
}

}  // extern "C"
