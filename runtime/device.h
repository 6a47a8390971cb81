// What the executor needs of a device. There is no entry per op: kernels are in the ops' records.
#pragma once

#include <freshet/primitive.h>
#include <freshet/session.h>

#include <map>
#include <memory>
#include <mutex>
#include <string>

namespace freshet::internal {

/// All of it is thread-safe.
class Device {
 public:
  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  Device(Device&&) = delete;
  Device& operator=(Device&&) = delete;
  virtual ~Device() = default;

  /// The kernel of `primitive` for this kind of device.
  virtual Kernel prepare(const Primitive& primitive, const Signature& signature) const = 0;
  /// An uninitialized tensor, which may outlive the device.
  virtual Tensor allocate(DType dtype, const Shape& shape) = 0;
  /// Gives back the memory that has not been reused since the last call.
  virtual void trim() = 0;
  virtual MemoryStats memory() const = 0;
  virtual void reset_peak_memory() = 0;
};

/// A session's devices, each made when it is first named.
class Devices {
 public:
  explicit Devices(const std::string& default_name);

  /// `name` is canonical, or empty for the default.
  Device& get(const std::string& name);

  template <class F>
  void for_each(F function) {
    const std::scoped_lock lock(mutex_);
    for (const auto& [name, device] : devices_) function(name, *device);
  }

 private:
  std::string default_name_;
  std::mutex mutex_;
  std::map<std::string, std::unique_ptr<Device>> devices_;
};

}  // namespace freshet::internal
