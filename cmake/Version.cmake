# Sets forebay_version to the numbers of the Python package's __version__, which is the only source.
set(version_file ${CMAKE_CURRENT_LIST_DIR}/../python/forebay/__init__.py)
file(STRINGS ${version_file} version_line REGEX "^__version__ = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" forebay_version "${version_line}")
if(NOT forebay_version)
  message(FATAL_ERROR "${version_file} has no line like __version__ = \"1.2.3\".")
endif()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${version_file})
