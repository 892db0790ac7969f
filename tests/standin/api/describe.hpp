// Fixed facts that the driver and the runtime both report.
#pragma once

#include <cuda.h>

#include "standin/model/machine.hpp"

namespace standin {

inline constexpr char kDeviceName[] = "Forebay stand-in";

// The runtime numbers attributes as the driver does. Those not modelled are 0.
int device_attribute(const Machine& machine, int attribute, int device);

struct ErrorText {
  int code;
  const char* name;
  const char* description;
};

// Null for an unknown code.
const ErrorText* find_error_text(int code);

}  // namespace standin
