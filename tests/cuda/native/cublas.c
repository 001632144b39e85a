// cuBLAS. Each function declares only the leading arguments that it uses.
#include "stand_in.h"

enum { SUCCESS };

int cublasCreate_v2(void** handle) {
  *handle = new_handle();
  return SUCCESS;
}

int cublasLtCreate(void** handle) { return cublasCreate_v2(handle); }

size_t cublasLtGetVersion(void) { return 130100; }

int cublasLtMatmulAlgoGetHeuristic(void* handle, void* operation, void* a, void* b, void* c, void* d,
                                   void* preference, int wanted, void* algorithms, int* found) {
  *found = 1;
  return SUCCESS;
}

#define MATMUL(function)                            \
  int function(void) {                              \
    count_launch();                                 \
    COUNT(matmuls, 1);                              \
    trace("matmul", "\"name\": \"%s\"", #function); \
    return SUCCESS;                                 \
  }

MATMUL(cublasGemmEx)
MATMUL(cublasGemmStridedBatchedEx)
MATMUL(cublasLtMatmul)
MATMUL(cublasSgemm_v2)
MATMUL(cublasSgemmEx)
MATMUL(cublasSgemmStridedBatched)
