#pragma once

#include "forebay/array.hpp"
#include "forebay/batch.hpp"
#include "forebay/device.hpp"
#include "forebay/error.hpp"
#include "forebay/prefetcher.hpp"
#include "forebay/queue.hpp"
#include "forebay/readback.hpp"
#include "forebay/stats.hpp"
#include "forebay/table.hpp"
