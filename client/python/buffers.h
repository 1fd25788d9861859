// The buffer protocol, in and out.
#ifndef TENSORLEND_CLIENT_PYTHON_BUFFERS_H_
#define TENSORLEND_CLIENT_PYTHON_BUFFERS_H_

#include <optional>

#include "client/python/interpreter.h"
#include "tensorlend/tensor.h"

namespace tensorlend::python {

// Borrows the buffer of `source`, whatever its strides and byte order. Returns
// nothing if it has no buffer of plain numbers. With `dtype`, the elements are
// read as that type, 4-bit ones a byte each.
std::optional<Tensor> FromBuffer(nb::handle source, std::optional<DType> dtype);

// The bf_getbuffer and bf_releasebuffer of a Tensor.
int GetBuffer(PyObject* self, Py_buffer* buffer, int flags);
void ReleaseBuffer(PyObject* self, Py_buffer* buffer);

}  // namespace tensorlend::python

#endif  // TENSORLEND_CLIENT_PYTHON_BUFFERS_H_
