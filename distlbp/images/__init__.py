"""From pictures to aligned crops: sources, detection, the mesh, copies and the audit."""
