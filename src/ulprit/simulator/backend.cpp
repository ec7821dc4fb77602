// What newer releases of PyTorch offer to backends written in Python, for those that lack it. See backend.py.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

using c10::Device;
using c10::Stream;

const Device DEVICE(c10::DeviceType::PrivateUse1, 0);
const Stream STREAM(Stream::DEFAULT, DEVICE);

// One device with one stream, on which every op has finished when it returns.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return DEVICE.type(); }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  Device getDevice() const override { return DEVICE; }
  Device exchangeDevice(Device) const override { return DEVICE; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device) const noexcept override { return STREAM; }
  Stream getDefaultStream(Device) const override { return STREAM; }
  Stream exchangeStream(Stream) const noexcept override { return STREAM; }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};

} // namespace

extern "C" void register_backend() {
  c10::impl::DeviceGuardImplRegistrar registrar(DEVICE.type(), new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

extern "C" void move_empty_tensor(c10::TensorImpl* tensor) {
  tensor->set_storage_keep_dtype(c10::Storage(c10::Storage::use_byte_size_t(), 0, c10::DataPtr(nullptr, DEVICE)));
  tensor->_change_backend_component_keys(DEVICE);
}
